"""Reads chat messages in every dialect into drafts, which are turns whose images are not yet placed."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from ...data.conversation import NO_ANSWER, Role
from ...errors import RowError
from ..columns import NAMES, PAIR_NAMES, listed, plain
from ..media_finder import MediaFinder
from ..source import Reading, Used
from ..values import answers, as_list, as_text, is_blank, looks_like_list, native
from .parts import Draft, draft, is_parts, present, unread_keys

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant"),
}
_MESSAGE_KEY = re.compile(r"""["'](role|from)["']""")
_PAIRS = (("user", "assistant"), ("human", "assistant"), ("question", "answer"))
_REASONING_KEYS = " ".join(NAMES["reasoning"]).split()
_TRAINED_KEYS = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")
# What a list of texts means in the columns whose names tell.
_LISTS = {
    **dict.fromkeys(("transcription", "lines"), "lines"),
    **dict.fromkeys(("label", "labels", "label_name", "label_text", "class_name", "class", "category"), "commas"),
    "annotations": "commas",  # Create ML's
    **dict.fromkeys(("answers", "caption", "captions"), "alternatives"),
}


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def read_messages(value: Any, media: MediaFinder) -> list[Draft]:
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
        drafts += _read_message(present(message, media), number, media)
    return drafts


def read_history(value: Any, media: MediaFinder) -> list[Draft]:
    drafts = []
    for item in map(native, as_list(value, "the history")):
        if isinstance(item, Mapping):
            drafts += read_messages([item], media)
        elif isinstance(item, list) and len(item) == 2:
            drafts += [draft("user", item[0], media), Draft("assistant", [as_text(item[1], "an answer")])]
        else:
            cause = f"the history holds {reprlib.repr(item)}"
            raise RowError("malformed message", cause, "write it as a list of [question, answer] pairs")
    return drafts


def with_input(drafts: list[Draft], extra: Any) -> list[Draft]:
    """Puts `extra` after the first question, on a line of its own."""
    asked = next((draft for draft in drafts if draft.role == "user"), None)
    if asked and not is_blank(extra):
        asked.parts.append("\n" + as_text(extra, "the input"))
    return drafts


def unpacked(value: Any) -> Any:
    """Parses messages, or one message, that were saved into a text cell. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and _MESSAGE_KEY.search(value):
        try:
            parsed = as_list(value if looks_like_list(value) else f"[{value}]", "the cell")
        except RowError:
            return value
        return parsed if is_messages(parsed) else value
    return value


def read_answer(value: Any, column: str, media: MediaFinder) -> tuple[list[Draft], list[str]]:
    """Returns the turns in an answer's cell, and the other right answers."""
    if plain(column) in ("completion", *PAIR_NAMES):
        value = unpacked(value)
    elif plain(column) in ("answers", "captions") and looks_like_list(value):
        value = as_list(value, "the list of answers")
    drafts = read_messages(value, media) if is_messages(value) else []
    if drafts:
        return drafts, []
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "type" in value[0] and is_parts(value):
        return [draft("assistant", value, media)], []
    texts = [] if is_messages(value) else answers(_joined(value, column, media.reading))
    if not texts and not media.reading.options.needs_answers:
        return [Draft("assistant", [NO_ANSWER.text], is_stand_in=True)], []
    if not texts:
        raise RowError("no answer", f"the answer ({column!r}) is empty", "write the answer, or remove the row")
    return [Draft("assistant", [texts[0]])], texts[1:]


def _joined(value: Any, column: str, reading: Reading) -> Any:
    """Joins a list of texts that are the lines or labels of one answer. A list of alternatives stays a list."""
    if not isinstance(value, list) or len(value) < 2 or not all(isinstance(item, str) for item in value):
        return value
    has_repeats = len(set(value)) < len(value)  # as where several people answered
    usual = _LISTS.get(plain(column))
    meaning = reading.use(Used.LIST_ANSWERS) or ("alternatives" if has_repeats and usual != "lines" else usual)
    if meaning is None and not reading.options.unanswered:
        reading.unused_inputs.remark(
            f"{column!r} holds lists, which are read as alternatives: only the first is trained. To train all of each, "
            "give --list-answers lines or commas; --list-answers alternatives says that this is meant."
        )
    elif meaning in ("lines", "commas"):
        reading.note(f"each list in {column!r} is one answer, in {meaning}")
        return ("\n" if meaning == "lines" else ", ").join(value)
    return value


def _read_message(message: dict[str, Any], number: int, media: MediaFinder) -> list[Draft]:
    """Returns the drafts of one message, and removes from `message` the keys that it reads."""
    keys, name = list(message), _take(message, "role", "from")
    if name is None:
        for question, answer in _PAIRS:
            if question in message:
                asked = draft("user", message.pop(question), media)
                reply = Draft("assistant", [as_text(message.pop(answer, None), "an answer")])
                _read_answer_keys(reply, message, number)
                asked.unread += unread_keys(message)
                return [asked, reply]
        cause = f"message {number} has no role (its keys are {listed(keys)})"
        raise RowError("unknown role", cause, 'write it as {"role": ..., "content": ...}')
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        cause = f"message {number} has the role {reprlib.repr(name)}"
        raise RowError("unknown role", cause, "use system, user or assistant")
    content = _take(message, "content", "value", "text")
    result = draft(role, content, media)
    if not is_blank(native(_take(message, "tool_calls", "function_call"))):
        raise RowError("unsupported content", f"message {number} calls a tool", "write the call as the answer's text")
    if role == "user":
        own = native(_take(message, "images", "image"))  # as Ollama has them
        if not is_blank(own):
            result.parts[:0] = map(media.source, own if isinstance(own, list) else [own])
        elif is_blank(native(content)):
            fix = "write the question, or <image> to ask with the image alone"
            raise RowError("no question", f"message {number} has no content", fix)
    if message and role == "assistant":
        _read_answer_keys(result, message, number)
    elif message:  # nothing but an answer is ever trained
        message = {key: value for key, value in message.items() if key not in (*_TRAINED_KEYS, "weight", "masked")}
    result.unread += unread_keys(message) if message else []
    return [result]


def _read_answer_keys(answer: Draft, message: dict[str, Any], number: int) -> None:
    weight = native(message.pop("weight", 1))
    if not isinstance(weight, int | float | str) or weight not in (0, 1, "0", "1"):
        cause = f"message {number} has the weight {reprlib.repr(weight)}"
        raise RowError("malformed message", cause, "use 1 to train on an answer, or 0 to only show it")
    marks = [weight, *(native(message.pop(key)) for key in _TRAINED_KEYS if key in message)]
    is_masked = str(message.pop("masked", "")).lower() in ("true", "1")
    answer.context_only = is_masked or any(is_false(mark) or mark in (0, "0") for mark in marks)
    answer.reasoning += as_text(_take(message, *_REASONING_KEYS), "the reasoning")


def _take(message: dict[str, Any], *keys: str) -> Any:
    """Removes and returns the value of the first of these keys that the message has."""
    for key in keys:
        if key in message:
            return message.pop(key)
    return None
