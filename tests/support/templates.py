"""These short chat templates render system, user and assistant turns as the published ones do."""


def body(placeholder, trim=False, video=""):
    """Returns a Jinja macro that writes a turn's content."""
    text = " | trim" if trim else ""
    return (
        "{% macro body(turn) %}"
        "{% if turn.content is string %}{{ turn.content" + text + " }}{% else %}"
        "{% for part in turn.content %}{{ '" + placeholder + "' if part.type == 'image' else "
        "'" + video + "' if part.type == 'video' else part.text" + text + " }}"
        "{% endfor %}{% endif %}{% endmacro %}"
    )


_QWEN_BODY = body("<|vision_start|><|image_pad|><|vision_end|>", video="<|vision_start|><|video_pad|><|vision_end|>")
_CHATML = r"""
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' ~ body(turn) ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""

_DEFAULT_SYSTEM = r"""
{{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' if messages[0].role != 'system' }}"""

# Only answers after the last question keep their reasoning, so a turn's text depends on its position.
_THINKING = r"""
{%- for turn in messages %}
    {%- set text = body(turn) | trim %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {%- if turn.role == 'system' and not loop.first %}
        {{- raise_exception('Only the first turn may be a system turn.') }}
    {%- elif turn.role == 'assistant' %}
        {%- set pieces = [text] if turn.reasoning_content is string else text.split('</think>') %}
        {%- set thought = pieces[0].split('<think>')[-1] if pieces[1:] else turn.reasoning_content or '' %}
        {%- if 'user' not in messages[loop.index:] | map(attribute='role') | list %}
            {{- '<think>\n' ~ thought | trim ~ '\n</think>\n\n' }}
        {%- endif %}
        {{- pieces[-1].lstrip('\n') }}
    {%- else %}
        {{- text }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('' if enable_thinking is true else '\n</think>\n\n') }}
{%- endif %}"""

_UTTERANCES = r"""
{%- for turn in messages %}
    {%- set gap = '' if turn.content is not string and turn.content[0].type == 'image' else ' ' %}
    {{- turn.role | capitalize ~ ':' ~ gap ~ body(turn) ~ '<end_of_utterance>\n' }}
{%- endfor %}
{{- 'Assistant:' if add_generation_prompt }}"""

# Images move to the front of their turn, every text ends in a space, and nothing ends an answer.
_LLAVA = r"""
{%- for turn in messages %}
    {{- turn.role | upper ~ ': ' if turn.role != 'system' }}
    {%- for part in turn.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}
    {%- for part in turn.content if part.type == 'text' %}{{ part.text ~ ' ' }}{% endfor %}
{%- endfor %}
{{- 'ASSISTANT:' if add_generation_prompt }}"""

TEMPLATES = {
    "qwen2_vl": _QWEN_BODY + _DEFAULT_SYSTEM + _CHATML,
    "qwen2_5_vl": _QWEN_BODY + _DEFAULT_SYSTEM + _CHATML,
    "qwen3_vl": _QWEN_BODY + _CHATML,
    "qwen3_5": _QWEN_BODY + _THINKING,
    "idefics3": body("<image>") + "<|im_start|>" + _UTTERANCES,
    "idefics2": body("<image>") + _UTTERANCES,
    "llava": _LLAVA,
}
