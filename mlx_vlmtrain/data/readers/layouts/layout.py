"""What every layout shares: images, the system message, rejected answers, and the columns left over."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....errors import RowError
from ...conversation import Conversation, Place
from ...media.images import ImageSource, image_source
from .. import values
from ..columns import Columns, listed, plain
from ..source import Reading
from . import pairs
from .messages import Draft, is_false, read_answer
from .turns import finish

Row = Mapping[str, Any]

_UNSUPPORTED = ("video", "videos", "audio", "audios", "tools")


class Layout(ABC):
    """Reads the rows that have one set of columns. The constructor takes the columns that it needs."""

    name: str

    def __init__(self, columns: Columns, reading: Reading) -> None:
        self.columns, self.reading, self.options = columns, reading, reading.options
        self._images = columns.take_all("image")
        self._system = columns.take("system")
        # Naming `chosen` as the answer is how one asks for supervised tuning on it.
        named = {plain(columns.chosen.get(role)) for role in ("answer", "messages")}
        self._rejected = [] if "chosen" in named and not self.options.preferences else columns.take_all("rejected")
        self._rejected_images = columns.called("rejected_images") if "chosen" not in named or self._rejected else []
        self._fields = columns.unused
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
        return f"{'preference pairs' if self._rejected and self.options.preferences else self.name} ({roles})"

    def read(self, where: Place, row: Row, root: Path | None) -> Conversation:
        self._refuse_untrainable(row)
        rejected = [name for name in self._rejected if not values.is_blank(row[name])]
        pairs.check_kind(rejected, "chosen" in self.columns.taken, self.options)
        drafts, others = self.drafts(row, root)
        system = values.as_text(row.get(self._system), "the system message") if self._system else ""
        images = self._read_images(row, root)
        values.check_text("".join(others))
        fields = {sys.intern(name): row[name] for name in self._fields if values.is_light(row[name])}
        if not rejected:
            return Conversation(where, finish(drafts, images, system, self.reading), tuple(others), fields)
        replies, more = read_answer(row[rejected[0]], rejected[0], root)
        if more or rejected[1:]:
            raise RowError("malformed pair", "the row has several rejected answers", "give each pair its own row")
        sides = pairs.sides(drafts, replies)
        turns, worse = pairs.join(*(finish(side, images, system, self.reading) for side in sides))
        return Conversation(where, turns, tuple(others), fields, None if self.options.only_scored else worse)

    def _refuse_untrainable(self, row: Row) -> None:
        for name in self._rejected_images:
            other = values.image_values(row[name])
            if other and [other] != [values.image_values(row.get(own)) for own in self._images]:
                cause = f"the row has {name!r}, so its sides differ before the answer"
                raise RowError("malformed pair", cause, "give both answers the same images")
        for name in self._verdicts:
            if is_false(row[name]) or (plain(name) == "kto_tag" and str(row[name]) == "0"):
                fix = "remove the row, or make it the `rejected` of a better answer and use --algorithm dpo"
                raise RowError("preference row", f"{name!r} is false, which marks a bad answer", fix)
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
