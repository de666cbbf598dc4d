"""Reads rows with structured boxes. Their answers are written by the ExampleBuilder, which knows model and image."""

from dataclasses import replace

from ...data.boxes import BOX_TAG, Annotation
from ...data.conversation import Conversation, Place
from ...errors import RowError
from .. import objects
from ..columns import Columns, plain
from ..media_finder import MediaFinder
from ..source import Reading
from .layout import Layout, Row
from .parts import Draft, draft

DEFAULT_PROMPT = "Detect every object in the image, and give its label and bounding box."


class Detection(Layout):
    """A detection row has an image and its boxes, and no written answer."""

    name = "detection"

    def __init__(self, columns: Columns, reading: Reading) -> None:
        self._boxes, self._labels = columns.take("boxes") or "", columns.take("labels")
        self._question = columns.take("question")
        self._size = columns.called("width", "image_width")[:1] + columns.called("height", "image_height")[:1]
        options = replace(reading.options, prompt=reading.options.prompt or DEFAULT_PROMPT)
        super().__init__(columns, replace(reading, options=options))

    @staticmethod
    def fits(columns: Columns) -> bool:
        """Beside a written answer, boxes are only a field of the row, unless --columns names them."""
        if "boxes" in columns.chosen:
            return True
        answers = set(columns.candidates("answer")) - set(columns.candidates("labels"))
        has_turns = columns.candidates("messages") or columns.candidates("chosen")
        return bool(columns.candidates("boxes")) and not (answers or has_turns or "answer" in columns.chosen)

    def drafts(self, row: Row, media: MediaFinder) -> tuple[list[Draft], list[str]]:
        question = row.get(self._question) if self._question else None
        return [draft("user", question, media), Draft("assistant", [BOX_TAG])], []

    def read(self, where: Place, row: Row, media: MediaFinder) -> Conversation:
        conversation, cell = super().read(where, row, media), row.get(self._boxes)
        if self.options.unanswered:
            return conversation
        if isinstance(cell, Annotation):  # a format has read the boxes already
            return objects.annotated(conversation, cell)
        if cell is None or (isinstance(cell, str) and not cell.strip()):
            cause = f"{self._boxes!r} is blank, which could mean no objects or not labelled"
            raise RowError("no answer", cause, "write [] for an image with no objects, or remove the row")
        found = objects.object_columns(cell)
        found = {"bbox": cell} if found is None else found
        if self._labels is None and plain(self._boxes) in objects.POINT_KEYS:
            found.setdefault("label", [objects.UNNAMED] * len(objects.boxes_in(found) or ()))
        own_labels = any(key in found for key in objects.LABEL_KEYS)
        labels = row.get(self._labels) if self._labels and not own_labels else None
        annotation = objects.from_objects(found, where, self.reading, labels)
        size = objects.declared_size(*(row[name] for name in self._size)) if len(self._size) == 2 else None
        refs = tuple(map(objects.label_text, objects.label_list(found.get("ref"))))
        return objects.annotated(conversation, replace(annotation, size=size, refs=refs))
