"""This module writes the training prompt as a Jinja template for llama.cpp, and as a Go one in Ollama's Modelfile.

The model's own template would not give that prompt there: llama.cpp hands it an image as text, and turns thinking on.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..adapters.adapter_file import AdapterMetadata
from ..data.conversation import Part, Role, Turn
from ..data.tokens import GUARD
from ..media.image_sources import FileImage
from ..models.pretrained.pretrained import Pretrained
from .settings import stop_tokens

_MOST_IMAGE_TOKENS = 4096  # llama.cpp's own limit. Ollama has no setting for a lower one
_JINJA = """\
{%- for message in messages -%}
  {%- if message.role == 'system' -%}
    {{- before_system + message.content + after_system -}}
  {%- elif message.role == 'assistant' -%}
    {{- before_answer + message.content + after_answer -}}
  {%- elif images_lead and '<__media' in message.content -%}
    {{- opening if loop.first else '' -}}
    {%- set pieces = message.content.split('<__media') -%}
    {%- for piece in pieces[1:] -%}
      {{- around_image + '<__media' + piece.split('__>')[0] + '__>' + around_image -}}
    {%- endfor -%}
    {%- for piece in pieces -%}{{- piece if loop.first else piece.split('__>')[1:] | join('__>') -}}{%- endfor -%}
  {%- else -%}
    {{- (opening if loop.first else '') + ('' if message.content.startswith('<__media') else gap) -}}
    {%- for piece in message.content.split('<__media') -%}
      {{- piece if loop.first else around_image + '<__media' + piece.replace('__>', '__>' + around_image) -}}
    {%- endfor -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- closing -}}{%- endif -%}
"""
# Ollama does not tell a template which message has the image, so every question is taken to begin with one.
_GO = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
    '{{ else if eq .Role "assistant" }}%(before_answer)s{{ .Content }}%(after_answer)s{{ end }}{{ end }}%(closing)s'
)


class PromptParts(NamedTuple):
    """Holds the text that a template writes around messages. Each part before a question ends where an image begins."""

    opening: str  # where the caller gives no system message
    before_system: str
    after_system: str
    gap: str  # before a question that begins with text
    before_answer: str
    after_answer: str
    closing: str  # after the last question

    @classmethod
    def of(cls, pretrained: Pretrained, metadata: AdapterMetadata) -> "PromptParts":
        """Finds the parts by rendering conversations whose messages are a marker character."""

        def written(*turns: tuple[Role, Part]) -> str:
            return pretrained.renderer.prompt(
                [Turn(role, (part,)) for role, part in turns], metadata.answers_think
            ).text

        opening, closing = written(("user", "\1")).split("\1")
        shared = os.path.commonprefix([opening, written(("user", FileImage("")))])  # noqa: RUF071 (text, not paths)
        gap = opening.removeprefix(shared)
        whole = written(("system", "\1"), ("user", "\1"), ("assistant", "\1"), ("user", "\1"))
        before_system, after_system, before_answer, after_answer, _ = whole.split("\1")
        after_system, after_answer = after_system.removesuffix(gap), after_answer.removesuffix(gap)
        if metadata.usual_system:
            asked = written(("system", metadata.usual_system), ("user", "\1"))
            shared = asked.rpartition("\1")[0].removesuffix(gap).replace(GUARD, "")
        return cls(shared, before_system, after_system, gap, before_answer, after_answer, closing)


def jinja_template(pretrained: Pretrained, metadata: AdapterMetadata, around_image: str) -> str:
    texts = PromptParts.of(pretrained, metadata)._asdict() | {"around_image": around_image}
    texts["images_lead"] = _images_lead(pretrained)
    return (
        "".join(f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in texts.items())
        + _JINJA
    )


def _images_lead(pretrained: Pretrained) -> bool:
    """Returns whether the model's template moves a question's images before its text."""
    text_first, image_first = (
        pretrained.renderer.prompt([Turn("user", parts)]).text for parts in (("Q", FileImage("")), (FileImage(""), "Q"))
    )
    return text_first == image_first


def write_modelfile(folder: Path, pretrained: Pretrained, metadata: AdapterMetadata, sources: Sequence[str]) -> None:
    """Writes Ollama's Modelfile, which names the weights in `sources`."""
    parts, system = PromptParts.of(pretrained, metadata), metadata.usual_system or ""
    template = _GO % parts._replace(opening=_go_text(parts.opening))._asdict()
    lines = [*(f"FROM {source}" for source in sources), f'TEMPLATE """{template}"""']
    if system and '"""' not in f'{system}""':  # for the models whose prompt Ollama writes without the template
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{pretrained.renderer.vocabulary.token(token)}"' for token in stop_tokens(pretrained)]
    # Ollama samples and punishes repeats by default, and reading a picture wants neither.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    lines.append(f"PARAMETER num_ctx {(metadata.max_seq_length or 0) + _MOST_IMAGE_TOKENS}")
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _go_text(text: str) -> str:
    """Escapes a user's text if it could end the Modelfile's string, or start an action of the template."""
    if '"' not in text and "{{" not in text:
        return text
    return '{{ "' + r"\x22".join(json.dumps(piece, ensure_ascii=False)[1:-1] for piece in text.split('"')) + '" }}'
