"""Chat messages in every dialect, read into drafts: turns whose images are not yet settled."""

import enum
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....errors import RowError
from ...conversation import Part, Role
from ...media.images import image_source
from ..columns import PAIR_NAMES, listed, plain
from ..values import answers, as_list, as_text, is_blank, looks_like_list, native

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant"),
}
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64")
_MESSAGE_KEY = re.compile(r"""["'](role|from)["']""")
_PAIRS = (("user", "assistant"), ("human", "assistant"), ("question", "answer"))


class Slot(enum.Enum):
    IMAGE = enum.auto()  # stands for the next of the row's images


@dataclass(slots=True)
class Draft:
    role: Role
    parts: list[Part | Slot]
    tagged: bool = False  # the content was one string, in which <image> is a placeholder
    context_only: bool = False
    reasoning: str = ""


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def read_messages(value: Any, root: Path | None) -> list[Draft]:
    if isinstance(value, Mapping):
        columns = list(value.values())
        if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
            value = [dict(zip(value, cells)) for cells in zip(*columns)]  # how Arrow stores a Sequence of structs
        else:
            value = [value]
    drafts = []
    for number, message in enumerate(as_list(value, "the conversation"), 1):
        if not isinstance(message, Mapping):
            cause = f"message {number} is {reprlib.repr(message)}"
            raise RowError("malformed message", cause, 'write it as {"role": ..., "content": ...}')
        drafts += _read_message(_present(message), number, root)
    return drafts


def read_history(value: Any, root: Path | None) -> list[Draft]:
    drafts = []
    for item in map(native, as_list(value, "the history")):
        if isinstance(item, Mapping):
            drafts += read_messages([item], root)
        elif isinstance(item, list) and len(item) == 2:
            drafts += [draft("user", item[0], root), Draft("assistant", [as_text(item[1], "an answer")])]
        else:
            cause = f"the history holds {reprlib.repr(item)}"
            raise RowError("malformed message", cause, "write it as a list of [question, answer] pairs")
    return drafts


def unpacked(value: Any) -> Any:
    """Messages, or one message, that were saved into a text cell; any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and _MESSAGE_KEY.search(value):
        try:
            parsed = as_list(value if looks_like_list(value) else f"[{value}]", "the cell")
        except RowError:
            return value
        return parsed if is_messages(parsed) else value
    return value


def read_answer(value: Any, column: str, root: Path | None) -> tuple[list[Draft], list[str]]:
    """The turns in an answer's cell, and the other right answers."""
    if plain(column) in ("completion", *PAIR_NAMES):
        value = unpacked(value)
    elif plain(column) in ("answers", "captions") and looks_like_list(value):
        value = as_list(value, "the list of answers")
    drafts = read_messages(value, root) if is_messages(value) else []
    if drafts:
        return drafts, []
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "type" in value[0] and is_parts(value):
        return [draft("assistant", value, root)], []
    texts = [] if is_messages(value) else answers(value)
    if not texts:
        raise RowError("no answer", f"the answer ({column!r}) is empty", "write the answer, or remove the row")
    return [Draft("assistant", [texts[0]])], texts[1:]


def _present(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Arrow gives every message and part the keys of all the others, as nulls."""
    return {plain(key): value for key, value in mapping.items() if value is not None}


def _read_message(message: dict[str, Any], number: int, root: Path | None) -> list[Draft]:
    name = message.get("role", message.get("from"))
    if name is None:
        for question, answer in _PAIRS:
            if question in message:
                reply = Draft("assistant", [as_text(message.get(answer), "an answer")])
                return [draft("user", message[question], root), reply]
        cause = f"message {number} has no role (its keys are {listed(message)})"
        raise RowError("unknown role", cause, 'write it as {"role": ..., "content": ...}')
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        cause = f"message {number} has the role {reprlib.repr(name)}"
        raise RowError("unknown role", cause, "use system, user or assistant")
    if not is_blank(native(message.get("tool_calls", message.get("function_call")))):
        raise RowError("unsupported content", f"message {number} calls a tool", "write the call as the answer's text")
    content = message.get("content", message.get("value", message.get("text")))
    result = draft(role, content, root)
    own = native(message.get("images", message.get("image")))  # as Ollama has them
    if role == "user" and not is_blank(own):
        result.parts[:0] = [image_source(image, root) for image in (own if isinstance(own, list) else [own])]
    elif role == "user" and is_blank(native(content)):
        fix = "write the question, or <image> to ask with the image alone"
        raise RowError("no question", f"message {number} has no content", fix)
    if role == "assistant":
        weight = native(message.get("weight", 1))
        if not isinstance(weight, int | float | str) or weight not in (0, 1, "0", "1"):
            cause = f"message {number} has the weight {reprlib.repr(weight)}"
            raise RowError("malformed message", cause, "use 1 to train on an answer, or 0 to only show it")
        result.context_only = weight in (0, "0") or is_false(message.get("loss")) or is_false(message.get("train"))
        result.reasoning = as_text(message.get("reasoning_content"), "the reasoning")
    return [result]


def is_parts(content: Any) -> bool:
    """Tells content parts from an answer that happens to be JSON."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, Mapping):
            keys = _present(part)
            kind = keys.get("type")
            if isinstance(kind, str) and kind in ("text", "output_text", "image", "image_url"):
                return keys.keys() <= {"type", "text", "index", "annotations", *_IMAGE_KEYS}
            return isinstance(content, list) and len(keys) == 1 and keys.keys() <= {"text", "image"}
    return isinstance(content, list) and all(isinstance(part, str) for part in content)


def draft(role: Role, content: Any, root: Path | None) -> Draft:
    content = native(content)
    if isinstance(content, str):
        return Draft(role, [content], tagged=True)
    if isinstance(content, list | Mapping) and (role != "assistant" or is_parts(content)):
        return Draft(role, [_read_part(part, root) for part in (content if isinstance(content, list) else [content])])
    return Draft(role, [as_text(content, f"the {role}'s message")])


def _read_part(part: Any, root: Path | None) -> Part | Slot:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        return image_source(part, root)
    if type(part.get("text")) is str and type(part.get("type")) is str and part["type"] == "text":
        return part["text"]  # most parts, so worth a short cut
    part = _present(part)
    image = next((part[key] for key in _IMAGE_KEYS if key in part and not _is_unset(part[key])), None)
    if "type" not in part and image is not None and not is_blank(part.get("text")):
        raise RowError("malformed message", "a part has both text and an image", "make them two parts")
    kind = as_text(part.get("type"), "a part's type").strip().lower()
    kind = kind or ("image" if image is not None else "text" if "text" in part else "")
    if kind in ("text", "input_text", "output_text"):
        texts = [part[key] for key in ("text", "content", "value") if key in part]
        if not texts:
            raise RowError("malformed message", "a text part has no text", 'write it as {"type": "text", "text": ...}')
        return as_text(texts[0], "a text part")
    if kind in ("image", "image_url", "input_image"):
        return Slot.IMAGE if image is None else image_source(image, root)
    cause = f"a part has the type {kind[:40]!r}" if kind else f"a part has no type (its keys are {listed(part)})"
    raise RowError("unsupported content", cause, "use only text and image parts")


def _is_unset(value: Any) -> bool:
    return all(cell is None for cell in value.values()) if isinstance(value, Mapping) else is_blank(value)
