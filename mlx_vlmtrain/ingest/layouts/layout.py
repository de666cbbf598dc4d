"""Defines what every layout shares: images, videos, the system message, rejected answers, and the other columns."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from ...data.conversation import Conversation, Place, Turn
from ...errors import RowError
from ...media.image_sources import ImageSource, Video
from .. import values
from ..columns import Columns, listed, plain
from ..media_finder import MediaFinder
from ..source import Reading
from . import pairs
from .messages import is_false, is_messages, read_answer, unpacked
from .multiple_choice import OptionColumns
from .parts import SIZE_KEYS, SPAN_KEYS, Draft, cell_videos, take_size, take_timing, unread_keys
from .turns import finish

Row = Mapping[str, Any]
Shown = TypeVar("Shown", bound=ImageSource)

_UNSUPPORTED = ("audio", "audios", "tools")


def take_named_answer(columns: Columns) -> str | None:
    """Takes the column that --columns names as the answer, or several, as in answer=shop+total."""
    return "+".join(columns.take_all("answer")) if "answer" in columns.chosen else None


class Layout(ABC):
    """A layout reads the rows that have one set of columns.

    A subclass takes its own columns in its constructor, before it calls this one, and gives `fits` and `drafts`.
    """

    name: str

    def __init__(self, columns: Columns, reading: Reading) -> None:
        self.columns, self.reading, self.options = columns, reading, reading.options
        self._images = columns.take_all("image")
        self.video_columns = columns.candidates("video")  # taken once a row has one
        self._spans = columns.called(*SPAN_KEYS)
        self._system = columns.take("system")
        self._reasoning = next(iter(columns.candidates("reasoning")), None)
        self._sizes = columns.called(*SIZE_KEYS)
        # Naming `chosen` as the answer is how one asks for supervised tuning on it.
        named = {plain(columns.chosen.get(role)) for role in ("answer", "messages")}
        self._rejected = [] if "chosen" in named and not self.options.wants_pairs else columns.take_all("rejected")
        has_sides = "chosen" not in named or self._rejected
        self._rejected_media = columns.called("rejected_images", "rejected_videos") if has_sides else []
        self._fields = columns.unused
        self.option_columns = OptionColumns(columns)
        self._verdicts = columns.called("label", "kto_tag")
        self._unsupported = columns.called(*_UNSUPPORTED)

    @staticmethod
    @abstractmethod
    def fits(columns: Columns) -> bool: ...

    @abstractmethod
    def drafts(self, row: Row, media: MediaFinder) -> tuple[list[Draft], list[str]]:
        """Returns the row's turns, and the other right answers to the last one."""

    def answer_in(self, row: Row, column: str) -> Any:
        """Returns the answer's cell, or the JSON object that several make."""
        names = self.columns.taken.get("answer", ())
        if len(names) < 2:
            return row.get(column)
        return values.joined_answer({name.strip(): row.get(name) for name in names})

    def describe(self) -> str:
        roles = ", ".join(f"{role}={'+'.join(names)}" for role, names in self.columns.taken.items())
        return f"{'preference pairs' if self._rejected and self.options.wants_pairs else self.name} ({roles})"

    def read(self, where: Place, row: Row, media: MediaFinder) -> Conversation:
        """Returns the conversation for a row: its drafts, finished with what the shared columns hold."""
        self._refuse_untrainable(row)
        rejected = [name for name in self._rejected if not (values.is_blank(row[name]) or self.options.unanswered)]
        pairs.check_kind(rejected, "chosen" in self.columns.taken, self.options)
        drafts, others = self.drafts(row, media)
        system = values.as_text(row.get(self._system), "the system message") if self._system else ""
        images = self._one_list("image", self._images, [self._images_in(row.get(name), media) for name in self._images])
        videos = self._read_videos(where, row, media)
        values.check_text("".join(others))
        self._add_reasoning(drafts, row)
        size = take_size({plain(name): row[name] for name in self._sizes}) if self._sizes else None
        if size:
            self.columns.taken["size"] = self._sizes
        fields = {sys.intern(name): row[name] for name in self._fields if values.is_light(row[name])}
        for name in (*self.video_columns, *self._spans) if videos else ():
            fields.pop(name, None)
        fields |= {name: row[name] for name in self.options.kept_fields if name in row}
        fields |= self._all_columns(row) if self.options.passes_columns else {}
        is_chat = self.options.sampled and self._is_chat(row)
        if self.options.sampled and not (
            "messages" in self.columns.taken and drafts and drafts[-1].role == "assistant"
        ):
            for draft in drafts[:-1]:  # answers inside a prompt are its examples
                draft.context_only = True

        def finished(side: list[Draft]) -> tuple[Turn, ...]:
            for key in (key for draft in side for key in draft.unread):
                self.reading.unused_inputs.add("key", key, where)
            return finish(side, images, videos, size, system, self.reading, media)

        shown = self._prompt_columns() if self.options.passes_columns else ()
        conversation = partial(
            Conversation, where, other_answers=tuple(others), fields=fields, is_chat=is_chat, prompt_columns=shown
        )
        if not rejected:
            return conversation(finished(drafts))
        replies, more = read_answer(row[rejected[0]], rejected[0], media)
        if more or rejected[1:]:
            raise RowError("malformed pair", "the row has several rejected answers", "give each pair its own row")
        chosen, other = map(finished, pairs.sides(drafts, replies))
        turns, worse = pairs.join(chosen, other, self.options)
        return conversation(turns, rejected=None if self.options.drops_rejected else worse)

    def _prompt_columns(self) -> tuple[str, ...]:
        roles = ("image", "video", "messages", "question")
        return tuple(name for role in roles for name in self.columns.taken.get(role, ()))

    def _all_columns(self, row: Row) -> dict[str, Any]:
        """Returns the cells for reward functions. Those that may hold whole pictures count only if they are small."""
        bulky = self._prompt_columns()
        return {name: row[name] for name in self.columns.names if name not in bulky or values.is_light(row[name])}

    def _is_chat(self, row: Row) -> bool:
        taken = self.columns.taken
        return "messages" in taken or any(is_messages(unpacked(row.get(name))) for name in taken.get("question", ()))

    def _add_reasoning(self, drafts: list[Draft], row: Row) -> None:
        """Adds the reasoning column to the last answer, unless that holds its own."""
        cell = row.get(self._reasoning) if self._reasoning else None
        if self._reasoning and drafts and not drafts[-1].reasoning and not isinstance(cell, bool | None):
            if "</think>" not in "".join(part for part in drafts[-1].parts if isinstance(part, str)):
                drafts[-1].reasoning = values.as_text(cell, "the reasoning")
            self.columns.taken["reasoning"] = [self._reasoning]

    def _refuse_untrainable(self, row: Row) -> None:
        for name in self._rejected_media:
            other, kind = values.image_values(row[name]), plain(name).removeprefix("rejected_")
            ours = self._images if kind == "images" else self.video_columns
            if other and [other] != [values.image_values(row.get(own)) for own in ours]:
                cause = f"the row has {name!r}, so its sides differ before the answer"
                raise RowError("malformed pair", cause, f"give both answers the same {kind}")
        for name in self._verdicts if self.options.needs_answers else []:
            if is_false(row[name]) or (plain(name) == "kto_tag" and str(row[name]) == "0"):
                fix = "remove the row, or make it the `rejected` of a better answer and use --algorithm dpo"
                raise RowError("preference row", f"{name!r} is false, which marks a bad answer", fix)
        for name in self._unsupported:
            if not values.is_blank(row[name]) and str(row[name])[:3] != "[]":
                cause = f"the row has {name!r}, and only text, images and video are trained"
                raise RowError("unsupported content", cause, "remove the row, or that column")

    @staticmethod
    def _images_in(cell: Any, media: MediaFinder) -> list[ImageSource]:
        return [media.source(item) for item in values.image_values(cell)]

    def _read_videos(self, where: Place, row: Row, media: MediaFinder) -> list[Video]:
        unread: dict[str, Any] = {}
        cells = [cell_videos(row.get(name), media, unread) for name in self.video_columns]
        videos = self._one_list("video", self.video_columns, cells)
        if not videos:
            return []
        for key in unread_keys(unread):
            self.reading.unused_inputs.add("key", key, where)
        self.columns.taken |= {"video": self.video_columns} | ({"span": self._spans} if self._spans else {})
        return list(map(take_timing({plain(name): row[name] for name in self._spans}).applied, videos))

    def _one_list(self, role: str, names: list[str], cells: list[list[Shown]]) -> list[Shown]:
        cells = [cell for cell in cells if cell]
        # image_1, image_2 and front+back add up; `image` and `images` are two names for the same thing.
        if len(cells) < 2 or role in self.columns.chosen or plain(names[-1])[-1].isdigit():
            return [image for cell in cells for image in cell]
        if any(cell != cells[0] for cell in cells):
            cause = f"the columns {listed(names)} hold different {role}s"
            fix = f"choose with --columns {role}={names[0]}, or take all with {role}={'+'.join(names)}"
            raise RowError("ambiguous columns", cause, fix)
        return cells[0]
