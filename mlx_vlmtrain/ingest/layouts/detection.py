"""Rows with structured boxes. Their answers are left for the Encoder, which knows the model and the image."""

import re
from dataclasses import replace
from typing import Any

from ...data.boxes import BOX_TAG, REF_TAG, Annotation
from ...data.conversation import Conversation, Place
from ...errors import RowError
from ...system.console import counted
from .. import values
from ..columns import Columns, plain
from ..pictures import Pictures
from ..source import Reading
from . import objects
from .layout import Layout, Row
from .parts import Draft, draft

DEFAULT_PROMPT = "Detect every object in the image, and give its label and bounding box."
_TAGS = re.compile(f"{REF_TAG}|{BOX_TAG}")
_NOT_PROSE = re.compile(rf"{REF_TAG}|{BOX_TAG}|bbox_2d|label|json|\W")


class Detection(Layout):
    """An image and its boxes, with no written answer."""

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

    def drafts(self, row: Row, pictures: Pictures) -> tuple[list[Draft], list[str]]:
        question = row.get(self._question) if self._question else None
        return [draft("user", question, pictures), Draft("assistant", [BOX_TAG])], []

    def read(self, where: Place, row: Row, pictures: Pictures) -> Conversation:
        conversation, cell = super().read(where, row, pictures), row.get(self._boxes)
        if self.options.unanswered:
            return conversation
        if isinstance(cell, Annotation):  # from a format that knows its boxes
            return _annotated(conversation, cell)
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
        return _annotated(conversation, replace(annotation, size=size, refs=refs))


def with_tagged_boxes(conversation: Conversation, cell: Any, reading: Reading) -> Conversation | None:
    """ms-swift's grounding rows: text with <ref-object> and <bbox> tags, and the `objects` that fill them."""
    tags = [tag for turn in conversation.turns for tag in _TAGS.findall(turn.text)]
    found = objects.object_columns(cell) if tags and not values.is_blank(cell) else None
    if found is None:
        return None
    refs = tuple(map(objects.label_text, objects.label_list(found.get("ref"))))
    boxes = objects.box_list(found.get("bbox"))
    for tag, given, name in ((REF_TAG, refs, "ref"), (BOX_TAG, boxes, "bbox")):
        if tags.count(tag) != len(given):
            cause = f"the text has {counted(tags.count(tag), f'{tag} tag')}, and `objects` has {len(given)} in `{name}`"
            raise RowError("placeholder mismatch", cause, "give one for each tag")
    answer = conversation.turns[-1].text
    labels = _labels(tags, refs, answer)
    annotation = objects.from_objects({"ref": [], **found}, conversation.where, reading, labels)
    # An answer that is nothing but its boxes is a list of objects, which each family has its own way to write.
    is_list = boxes and answer.count(BOX_TAG) == len(boxes) and not _NOT_PROSE.sub("", answer)
    return _annotated(conversation, replace(annotation, refs=refs, inline=not is_list))


def _labels(tags: list[str], refs: tuple[str, ...], answer: str) -> list[str]:
    """Each box is named by the phrase before it, or by the one after it where the answer is written that way."""
    count, own = tags.count(BOX_TAG), _TAGS.findall(answer)
    if count and own == [BOX_TAG, REF_TAG] * count:
        return list(refs[-count:])
    labels, phrases = [], iter(refs)
    label = refs[0] if refs else "object"
    for tag in tags:
        if tag == REF_TAG:
            label = next(phrases)
        else:
            labels.append(label)
    return labels


def _annotated(conversation: Conversation, annotation: Annotation) -> Conversation:
    if len(conversation.images) != 1:
        cause = f"the row has boxes and {counted(len(conversation.images), 'image')}"
        raise objects.invalid(cause, "give each such row exactly one image")
    if conversation.rejected:
        raise objects.invalid("a preference pair has structured boxes", "write both answers out as text")
    return replace(conversation, annotation=annotation)
