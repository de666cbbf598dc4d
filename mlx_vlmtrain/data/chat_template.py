"""A model's chat template, run as `apply_chat_template` runs it."""

from typing import Any

from jinja2.exceptions import SecurityError, TemplateSyntaxError

from ..errors import InputError, RowError

Message = dict[str, Any]


class ChatTemplate:
    """`apply_chat_template` copies and converts its arguments at each call, which takes five times as long as the
    template does. Our messages are plain already.
    """

    def __init__(self, source: str, tokenizer: Any) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template  # in Jinja's immutable sandbox

        self.folder = tokenizer.name_or_path
        try:
            self._template = _compile_jinja_template(source)
        except TemplateSyntaxError as error:
            raise self._broken("is not valid Jinja", error) from None
        self._constants = {**self._template.globals, **tokenizer.special_tokens_map, "tools": None, "documents": None}

    def render(self, messages: list[Message], generation_prompt: bool, thinking: bool) -> str:
        given = {"messages": messages, "add_generation_prompt": generation_prompt, "enable_thinking": thinking}
        context = self._template.new_context(self._constants | given, shared=True)
        try:
            return "".join(self._template.root_render_func(context))
        except SecurityError as error:
            raise self._broken("reaches outside its sandbox", error) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise RowError(
                "chat template",
                f"the model's chat template refuses this row ({str(error).rstrip('.')})",
                "order the turns as system, user, assistant, user, and so on, with the published template",
            ) from None

    def _broken(self, cause: str, error: Exception) -> InputError:
        """No row is to blame."""
        return InputError(
            f"The chat template in {self.folder} {cause} ({str(error).rstrip('.')}). "
            "Restore the template that was published with the model."
        )
