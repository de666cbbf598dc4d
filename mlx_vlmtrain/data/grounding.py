"""This module writes a row's boxes as text once its image's size is settled, and reads a model's boxes back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import RowError
from ..system.console import counted
from .boxes import BOX_TAG, NUMBER, OVERHANG, REF_TAG, Box, clipped, into, out_of, upright
from .conversation import Conversation, Turn
from .example import Example, PlacedImage
from .image_processor import ImageProcessor

NO_OBJECTS = "No objects found."
_TAGS = re.compile(f"{REF_TAG}|{BOX_TAG}")
_WRITTEN_BOXES = re.compile(rf"[\[(]{NUMBER},{NUMBER},{NUMBER},{NUMBER}[\])]|bbox_2d|point_2d")
_MAYBE_POINTS = re.compile(rf"""[\[(]{NUMBER},{NUMBER}[\])]|\bx1?["']?\s*[=:]\s*["']?\d""")  # mathematics matches too
_WARNINGS = {
    "crowds": "Crowd regions in {rows} are not trained, and are ignored in scoring.",
    "cropped_boxes": (
        "This model crops its images, which cuts boxes in {rows}. Answers hold only what is left in view, and "
        "scores count the whole. Pad the images to squares to keep everything."
    ),
    "resized_text_points": (
        "Pairs of numbers are written as text in {rows} whose images are resized. This model counts in pixels of the "
        "resized image, so if they are points, give them as `points` and `labels`, which are converted."
    ),
}


def with_boxes(
    conversation: Conversation, images: Sequence[PlacedImage], image_processor: ImageProcessor
) -> Conversation:
    """Returns the conversation with its boxes written as this model should write them for this image."""
    if conversation.annotation is None:
        return conversation
    if len(images) > 1:
        cause = f"the row has boxes and a document of {len(images)} pages"
        raise RowError("invalid box", cause, "name the page that they are on, as in file.pdf#page=2")
    (image,), style = images, image_processor.box_style
    annotation = upright(conversation.annotation, image.info)
    visible = _in_view(annotation.boxes, image, image_processor)
    if annotation.inline and len(visible) < len(annotation.boxes):
        cause = "the text refers to a box that this model's crop of the image leaves out"
        raise RowError("invalid box", cause, "pad the image to a square, or remove the row")
    fillings = {REF_TAG: iter([style.write_ref(ref) for ref in annotation.refs])}
    fillings[BOX_TAG] = iter([style.write_box(box.corners, image.geometry) for box in visible if annotation.inline])

    def filled(turn: Turn) -> Turn:
        parts = (
            _TAGS.sub(lambda tag: next(fillings[tag[0]], tag[0]), part) if isinstance(part, str) else part
            for part in turn.parts
        )
        return replace(turn, parts=tuple(parts))

    turns = [filled(turn) for turn in conversation.turns]
    if not annotation.inline:
        turns[-1] = replace(turns[-1], parts=(style.write(visible, image.geometry) if visible else NO_OBJECTS,))
    boxes = [list(box.corners) for box in annotation.boxes]
    labels = [box.label for box in annotation.boxes]
    fields = {**conversation.fields, "boxes": boxes, "labels": labels}
    return replace(conversation, turns=tuple(turns), fields=fields, annotation=annotation)


def _in_view(boxes: Sequence[Box], image: PlacedImage, image_processor: ImageProcessor) -> list[Box]:
    window = image_processor.window(image.info.width, image.info.height)
    visible = [(box.label, clipped(into(window, box.corners))) for box in boxes]
    return [Box(label, corners) for label, corners in visible if corners]


def read_boxes(answer: str, image: PlacedImage, image_processor: ImageProcessor) -> list[Box]:
    """Returns the boxes in an answer about `image`, as fractions of the upright image."""
    window = image_processor.window(image.info.width, image.info.height)
    return [
        Box(box.label, out_of(window, box.corners)) for box in image_processor.box_style.parse(answer, image.geometry)
    ]


def box_notes(example: Example, image_processor: ImageProcessor) -> list[str]:
    """Returns what the user should hear about this row's boxes, as keys for `box_warnings`."""
    conversation, images = example.conversation, example.images
    annotation = conversation.annotation
    if annotation is None:
        if not (image_processor.box_style.in_pixels and any(map(_is_resized, images))):
            return []
        text = "\n".join(turn.text for turn in conversation.turns)
        if _WRITTEN_BOXES.search(text):
            return ["resized_text_boxes"]
        return ["resized_text_points"] if _MAYBE_POINTS.search(text) else []
    window = image_processor.window(images[0].info.width, images[0].info.height)
    cropped = any(not 0 <= value <= 1 for box in annotation.boxes for value in into(window, box.corners))
    return [note for note, applies in (("crowds", annotation.crowds), ("cropped_boxes", cropped)) if applies]


def may_write_places(conversation: Conversation) -> bool:
    """Tells whether a row's text holds numbers that may be places in its picture, which could not move with it."""
    text = "\n".join(turn.text for turn in conversation.turns)
    return bool(conversation.annotation or _WRITTEN_BOXES.search(text) or _MAYBE_POINTS.search(text))


def _is_resized(image: PlacedImage) -> bool:
    sides = zip(image.geometry.crops[0][:2], (image.info.width, image.info.height))
    return any(abs(seen - own) > OVERHANG * own for seen, own in sides)


def box_warnings(counts: Mapping[str, int]) -> list[str]:
    return [text.format(rows=counted(counts[key], "row")) for key, text in _WARNINGS.items() if counts.get(key)]
