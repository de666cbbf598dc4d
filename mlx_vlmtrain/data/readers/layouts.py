"""What the columns of a row mean. To add a layout, write a subclass of RowLayout and list it in LAYOUTS."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import RowError
from ..conversation import Conversation
from ..images import ImageSource, image_source
from . import values
from .columns import Columns, listed, plain
from .messages import Draft, draft, is_false, is_messages, is_parts, read_history, read_messages
from .source import ReadOptions
from .turns import finish

Row = Mapping[str, Any]

_REJECTED = ("rejected", "rejected_response", "rejected_messages", "rejected_images")
_UNSUPPORTED = ("video", "videos", "audio", "audios", "tools")


def _preference_row(cause: str) -> RowError:
    fix = "remove the rejected answer, or train on a `chosen` column alone with --columns answer=chosen"
    return RowError("preference row", cause, fix)


def _is_chosen(column: str | None) -> bool:
    return plain(column) == "chosen"


class RowLayout(ABC):
    """Reads the rows that have one set of columns. The constructor takes the columns that it needs."""

    name: str

    def __init__(self, columns: Columns, options: ReadOptions) -> None:
        self.columns, self.options = columns, options
        self._images = columns.take_all("image")
        self._system = columns.take("system")
        self._fields = columns.unused
        only_chosen = _is_chosen(options.columns.get("answer")) or _is_chosen(options.columns.get("messages"))
        self._rejected = [] if only_chosen else [name for name in columns.names if plain(name) in _REJECTED]
        self._verdicts = columns.called("label", "kto_tag")
        self._unsupported = columns.called(*_UNSUPPORTED)

    @staticmethod
    @abstractmethod
    def fits(columns: Columns) -> bool: ...

    @abstractmethod
    def drafts(self, row: Row, root: Path | None) -> tuple[list[Draft], list[str]]:
        """The turns, and the other right answers to the last one."""

    def describe(self) -> str:
        roles = ", ".join(f"{role}={'+'.join(names)}" for role, names in self.columns.taken.items())
        return f"{self.name} ({roles})"

    def read(self, where: str, row: Row, root: Path | None) -> Conversation:
        self._refuse_untrainable(row)
        drafts, others = self.drafts(row, root)
        system = values.as_text(row.get(self._system), "the system message") if self._system else ""
        turns = finish(drafts, self._read_images(row, root), system, self.options)
        values.check_text("".join(others))
        fields = {sys.intern(name): row[name] for name in self._fields if values.is_light(row[name])}
        return Conversation(where, turns, tuple(others), fields)

    def _refuse_untrainable(self, row: Row) -> None:
        for name in self._rejected:
            if not values.is_blank(row[name]):
                raise _preference_row(f"the row has {name!r}, so it is preference data")
        for name in self._verdicts:
            if is_false(row[name]) or (plain(name) == "kto_tag" and str(row[name]) == "0"):
                raise RowError("preference row", f"{name!r} is false, which marks a bad answer", "remove the row")
        for name in self._unsupported:
            if not values.is_blank(row[name]) and str(row[name])[:3] != "[]":
                cause = f"the row has {name!r}, and only text and images are trained"
                raise RowError("unsupported content", cause, "remove the row, or that column")

    def _read_images(self, row: Row, root: Path | None) -> list[ImageSource]:
        cells = [[image_source(item, root) for item in values.image_values(row.get(name))] for name in self._images]
        cells = [cell for cell in cells if cell]
        # image_1, image_2 and front+back add up; `image` and `images` are two names for the same thing.
        if len(cells) < 2 or "image" in self.columns.chosen or plain(self._images[-1])[-1].isdigit():
            return [image for cell in cells for image in cell]
        if any(cell != cells[0] for cell in cells):
            cause = f"the columns {listed(self._images)} hold different images"
            fix = f"choose with --columns image={self._images[0]}, or take all with image={'+'.join(self._images)}"
            raise RowError("ambiguous columns", cause, fix)
        return cells[0]


class Preferences(RowLayout):
    """Recognised so that neither side is taken for a good answer."""

    name = "preference pairs"

    @staticmethod
    def fits(columns: Columns) -> bool:
        named = columns.chosen.keys() & {"answer", "messages"}
        supervised = columns.candidates("messages") or columns.candidates("answer")
        return not named and not supervised and bool(columns.called("chosen", *_REJECTED))

    def describe(self) -> str:
        return self.name

    def drafts(self, row: Row, root: Path | None) -> tuple[list[Draft], list[str]]:
        raise _preference_row("the row is a preference pair")


class Chat(RowLayout):
    """A column of messages: TRL, OpenAI, LLaVA, ShareGPT, the_cauldron."""

    def __init__(self, columns: Columns, options: ReadOptions) -> None:
        self._messages = columns.take("messages") or ""
        # A prompt in messages, with its answer in a column of its own.
        self._answer = columns.take("answer") if "answer" in columns.chosen else None
        self.name = {"conversations": "ShareGPT conversations", "texts": "user/assistant pairs"}.get(
            plain(self._messages), "chat messages"
        )
        super().__init__(columns, options)

    @staticmethod
    def fits(columns: Columns) -> bool:
        named = columns.chosen
        return bool(columns.candidates("messages")) and ("messages" in named or "question" not in named)

    def drafts(self, row: Row, root: Path | None) -> tuple[list[Draft], list[str]]:
        drafts = read_messages(row.get(self._messages), root)
        replies, others = _read_answer(row, self._answer, root) if self._answer else ([], [])
        return drafts + replies, others


class QuestionAnswer(RowLayout):
    """A column for the answer and usually one for the question: tables, Alpaca, ms-swift, prompt/completion."""

    def __init__(self, columns: Columns, options: ReadOptions) -> None:
        self._answer = columns.take("answer") or ""
        self._question = columns.take("question")
        self._input, self._history, self._reasoning = map(columns.take, ("input", "history", "reasoning"))
        self.name = {
            ("instruction", "output"): "Alpaca",
            ("query", "response"): "ms-swift",
            ("prompt", "completion"): "prompt and completion",
        }.get((plain(self._question), plain(self._answer)), "columns")
        super().__init__(columns, options)
        if self._question is None and not options.prompt and not _is_chosen(self._answer):  # it may hold the prompt
            fix = 'give one for all rows, as in --prompt "Describe the image.", or name it with --columns question=NAME'
            raise RowError("no question", f"none of the columns ({listed(columns.names)}) is a question", fix)

    @staticmethod
    def fits(columns: Columns) -> bool:
        return bool(columns.candidates("answer"))

    def describe(self) -> str:
        return super().describe() + ("" if self._question or not self.options.prompt else ", asking --prompt")

    def drafts(self, row: Row, root: Path | None) -> tuple[list[Draft], list[str]]:
        drafts = read_history(row.get(self._history), root) if self._history else []
        replies, others = _read_answer(row, self._answer, root)
        if self._reasoning and replies:
            replies[-1].reasoning = values.as_text(row.get(self._reasoning), "the reasoning")
        question = row.get(self._question) if self._question else None
        if any(reply.role == "user" for reply in replies):  # the answer column repeats the prompt
            return drafts + replies, others
        if is_messages(question := _unpacked(question)):
            return drafts + read_messages(question, root) + replies, others
        if self._input and not values.is_blank(extra := row.get(self._input)):
            texts = (values.as_text(question, "the question"), values.as_text(extra, "the input"))
            question = "\n".join(filter(None, texts))
        if values.is_blank(question) and not self.options.prompt and replies:
            raise RowError("no question", "the question is empty", "write it, or give one for such rows with --prompt")
        if isinstance(question, list) and len(question) > 1 and all(isinstance(item, str) for item in question):
            raise RowError("not text", f"the row has a list of {len(question)} questions", "give each its own row")
        return [*drafts, draft("user", question, root), *replies], others


def _unpacked(value: Any) -> Any:
    """Messages that were saved into a text cell; any other text stays as it is."""
    if values.looks_like_list(value) and "role" in value:
        try:
            parsed = values.as_list(value, "the cell")
        except RowError:
            return value
        return parsed if is_messages(parsed) else value
    return value


def _read_answer(row: Row, column: str, root: Path | None) -> tuple[list[Draft], list[str]]:
    value = row.get(column)
    if plain(column) == "completion":
        value = _unpacked(value)
    elif plain(column) in ("answers", "captions") and values.looks_like_list(value):
        value = values.as_list(value, "the list of answers")
    if is_messages(value):
        return read_messages(value, root), []
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "type" in value[0] and is_parts(value):
        return [draft("assistant", value, root)], []
    texts = values.answers(value)
    if not texts:
        raise RowError("no answer", f"the answer ({column!r}) is empty", "write the answer, or remove the row")
    return [Draft("assistant", [texts[0]])], texts[1:]


LAYOUTS: tuple[type[RowLayout], ...] = (Preferences, Chat, QuestionAnswer)  # the first that fits is used


def choose_layout(columns: Columns, options: ReadOptions) -> RowLayout:
    for layout in LAYOUTS:
        if layout.fits(columns):
            return layout(columns, options)
    cause = f"none of the columns ({listed(columns.names)}) holds messages or an answer"
    raise RowError("no answer", cause, "name them, as in --columns image=NAME question=NAME answer=NAME")
