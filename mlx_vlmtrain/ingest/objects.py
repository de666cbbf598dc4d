"""Reads cells that hold boxes and labels, in each of the shapes that datasets use. Formats and layouts share it."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from ..data.boxes import BOX_TAG, REF_TAG, Annotation, Box, Corners
from ..data.conversation import Conversation, Place
from ..errors import InputError, RowError
from ..system.console import counted
from . import values
from .columns import listed, plain
from .source import Reading, Used

POINT_KEYS = ("points", "point", "point_2d")
BOX_KEYS = ("bbox", "bboxes", "box", "boxes", *POINT_KEYS)
UNNAMED = "object"  # the label where the data has none
LABEL_KEYS = ("ref", "category_name", "name", "category", "categories", "label", "labels", "class", "category_id")
_TAGS = re.compile(f"{REF_TAG}|{BOX_TAG}")
_NOT_PROSE = re.compile(rf"{REF_TAG}|{BOX_TAG}|bbox_2d|label|json|\W")
_SCALES = {"": None, "normalized": 1, "100": 100, "1000": 1000}
_SWIFT_TYPES = {"real": "xyxy", "norm1": "xyxy-normalized", "norm1000": "xyxy-1000"}


def invalid(cause: str, fix: str = "correct it, or remove the row") -> RowError:
    return RowError("invalid box", cause, fix)


def items(cell: Any, what: str) -> list[Any]:
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return [values.native(item) for item in values.as_list(cell, what)]


def box_list(cell: Any) -> list[Any]:
    boxes = items(cell, "the list of boxes")
    return [boxes] if boxes and isinstance(boxes[0], int | float) else boxes  # a single box


def label_list(cell: Any) -> list[Any]:
    is_single = isinstance(cell, int) or (isinstance(cell, str) and cell.strip()[:1] not in ("", "["))
    return [cell] if is_single else items(cell, "the list of labels")


def object_columns(cell: Any) -> dict[str, Any] | None:
    """Returns a cell of objects as a dict of lists, whether it came so or as a list of dicts, and otherwise None."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        (cell,) = items(f"[{cell}]", "the objects")
    if isinstance(cell, Mapping):
        return {plain(key): value for key, value in cell.items() if value is not None}
    objects = items(cell, "the list of boxes")
    if not all(isinstance(item, Mapping) for item in objects):
        return None
    keys = dict.fromkeys(key for item in objects for key, value in item.items() if value is not None)
    return {plain(key): [item.get(key) for item in objects] for key in keys}


def boxes_in(objects: dict[str, Any]) -> list[Any] | None:
    if objects.keys() >= {"x", "y"} and objects.keys().isdisjoint((*BOX_KEYS, "w", "width")):
        xs, ys = (value if isinstance(value, list) else [value] for value in (objects["x"], objects["y"]))
        return [list(point) for point in zip(xs, ys)]
    return next((box_list(objects[key]) for key in BOX_KEYS if key in objects), None)


def from_objects(objects: dict[str, Any], where: Place, reading: Reading, labels: Any = None) -> Annotation:
    """Returns the annotation for Hugging Face's `{bbox, category}` or ms-swift's `{ref, bbox}`."""
    boxes = boxes_in(objects)
    if boxes is None and not all(values.is_blank(values.native(value)) for value in objects.values()):
        raise invalid(f"the objects have no `bbox` (their keys are {listed(objects)})", "give each a bbox and a label")
    if labels is None:
        labels = next((objects[key] for key in LABEL_KEYS if key in objects), None)
    labels = label_list(labels)
    form = _SWIFT_TYPES.get(str(objects["bbox_type"])) if "bbox_type" in objects else reading.use(Used.BOX_FORMAT)
    if "bbox_type" in objects:
        if form is None:
            cause = f"the bbox_type is {reprlib.repr(objects['bbox_type'])}"
            raise invalid(cause, f"use one of {listed(_SWIFT_TYPES)}")
    elif "ref" in objects:
        form = form or _SWIFT_TYPES["real"]  # ms-swift's default
        labels = labels * len(boxes or ()) if len(labels) == 1 else labels
    if boxes and form is None:
        # Not a bad row: skipping those would leave only the images that have no objects.
        raise unknown_format(boxes[0], where)
    crowds = items(objects.get("iscrowd", objects.get("is_crowd")), "iscrowd")
    return annotation(boxes or [], labels, crowds, form or "xyxy", reading)


def unknown_format(box: Any, where: Place) -> InputError:
    if isinstance(box, list) and len(box) == 2:
        return InputError(
            f"{where}: the point {reprlib.repr(box)} could be in several units. Fix: give --box-format xyxy for "
            "pixels, xyxy-normalized for fractions of the image, xyxy-100 for percentages, or xyxy-1000."
        )
    return InputError(
        f"{where}: the box {reprlib.repr(box)} could be read in several ways. Fix: give --box-format xyxy "
        "(corners), xywh (top left and size, as in COCO) or cxcywh (centre and size), in pixels; add -normalized "
        "for fractions of the image, as in cxcywh-normalized (YOLO), or use xyxy-1000. If the boxes are not what "
        "the model should answer, name the column that is with --columns answer=NAME."
    )


def require_format(own: str, source: str, reading: Reading) -> None:
    """Raises if --box-format contradicts a format that defines its own boxes."""
    given = reading.use(Used.BOX_FORMAT)
    if given not in (None, own) and not reading.options.inherits_box_format:
        raise InputError(f"--box-format is {given}, but {source} are always {own}. Fix: leave out --box-format.")


def enclosing(points: Sequence[Sequence[Any]]) -> list[float]:
    """Returns the corners of the box around some points. One point stays a point."""
    pairs = [point for point in points if isinstance(point, list | tuple) and len(point) == 2]
    xs, ys = ([number(point[axis]) for point in pairs] for axis in (0, 1))
    across, down = [x for x in xs if x is not None], [y for y in ys if y is not None]
    if not len(across) == len(down) == len(points) > 0:
        raise invalid(f"the points {reprlib.repr(points)} are not finite numbers")
    return [min(across), min(down), max(across), max(down)][: 4 if len(points) > 1 else 2]


def annotation(
    boxes: Sequence[Any],
    labels: Sequence[Any],
    is_crowd: Sequence[Any],
    form: str,
    reading: Reading,
    size: tuple[float, float] | None = None,
) -> Annotation:
    """Returns the annotation for boxes in a --box-format, as corners. `size` is the picture's declared one."""
    if len(labels) != len(boxes) or len(is_crowd) not in (0, len(boxes)):
        name, count = ("labels", len(labels)) if len(labels) != len(boxes) else ("iscrowd", len(is_crowd))
        raise invalid(f"the boxes number {len(boxes)} and the {name} {count}", "give one for each box")
    order, _, unit = form.partition("-")
    objects: list[Box] = []
    crowds: list[Box] = []
    for box, label, crowd in zip(boxes, labels, is_crowd or [0] * len(boxes)):
        (crowds if crowd in (1, "1") else objects).append(Box(label_text(label), _corners(box, order, unit)))
    return Annotation(tuple(objects), tuple(crowds), _SCALES[unit], reading.use(Used.BOX_FRAME), size=size)


def label_text(label: Any) -> str:
    text = " ".join(str(label).split()) if isinstance(label, str | int | float) else ""
    if not text:
        raise invalid(f"a box has the label {reprlib.repr(label)}", "give each box a name")
    values.check_text(text)
    return text


def number(value: Any) -> float | None:
    try:
        found = float(value) if isinstance(value, int | float | str | Decimal | np.number) else math.nan
    except (ValueError, OverflowError):
        return None
    return found if math.isfinite(found) and not isinstance(value, bool) else None


def declared_size(width: Any, height: Any) -> tuple[float, float] | None:
    across, down = number(width), number(height)
    return (across, down) if across and down else None


def _corners(box: Any, order: str, unit: str) -> Corners:
    box = values.native(box)
    given = box if isinstance(box, list) else []
    numbers = [value for value in map(number, given) if value is not None]
    if len(given) != len(numbers) or len(numbers) not in (2, 4):
        raise invalid(f"the box {reprlib.repr(box)} is not four finite numbers, or two for a point")
    is_point = len(numbers) == 2
    if not unit and max(numbers) <= 1 and (any(value % 1 for value in numbers) if is_point else max(numbers[2:]) > 0):
        fix = f"give boxes in pixels, or (outside a COCO file) use --box-format {order}-normalized"
        raise invalid(f"the box {reprlib.repr(box)} is read as pixels, but looks like fractions of the image", fix)
    if is_point:
        return numbers[0], numbers[1], numbers[0], numbers[1]
    x, y, a, b = numbers
    if order == "cxcywh":
        x, y = x - a / 2, y - b / 2
    corners = (x, y, a, b) if order == "xyxy" else (x, y, x + a, y + b)
    if corners[2] <= x or corners[3] <= y:
        raise invalid(f"the box {reprlib.repr(box)} has no area as {order}", "correct it, or check --box-format")
    return corners


def with_names(cell: Any, column: str, class_names: Mapping[str, Sequence[str]]) -> Any:
    """Returns the cell with its ClassLabel ids as names. Those inside a column are listed as `column.key`."""
    if not any(name.partition(".")[0] == column for name in class_names) or isinstance(cell, str):
        return cell
    cell = values.native(cell)
    if isinstance(cell, list):
        return [with_names(item, column, class_names) for item in cell]
    if isinstance(cell, Mapping):
        inner = {name.partition(".")[2]: names for name, names in class_names.items() if name.startswith(f"{column}.")}
        return {key: with_names(item, key, inner) if plain(key) in LABEL_KEYS else item for key, item in cell.items()}
    names = class_names.get(column)
    if isinstance(cell, int) and names:
        if not 0 <= cell < len(names):
            raise invalid(f"the class id {cell} has no name", "label the box, or use a split with labels")
        return names[cell]
    return cell


def with_tagged_boxes(conversation: Conversation, cell: Any, reading: Reading) -> Conversation | None:
    """Fills ms-swift's <ref-object> and <bbox> tags from the `objects` cell. Returns None for a row without them."""
    tags = [tag for turn in conversation.turns for tag in _TAGS.findall(turn.text)]
    found = object_columns(cell) if tags and not values.is_blank(cell) else None
    if found is None:
        return None
    refs = tuple(map(label_text, label_list(found.get("ref"))))
    boxes = box_list(found.get("bbox"))
    for tag, given, name in ((REF_TAG, refs, "ref"), (BOX_TAG, boxes, "bbox")):
        if tags.count(tag) != len(given):
            cause = f"the text has {counted(tags.count(tag), f'{tag} tag')}, and `objects` has {len(given)} in `{name}`"
            raise RowError("placeholder mismatch", cause, "give one for each tag")
    answer = conversation.turns[-1].text
    labels = _tag_labels(tags, refs, answer)
    tagged = from_objects({"ref": [], **found}, conversation.where, reading, labels)
    # An answer that is nothing but its boxes is a list of objects, which each family has its own way to write.
    is_list = boxes and answer.count(BOX_TAG) == len(boxes) and not _NOT_PROSE.sub("", answer)
    return annotated(conversation, replace(tagged, refs=refs, inline=not is_list))


def _tag_labels(tags: list[str], refs: tuple[str, ...], answer: str) -> list[str]:
    """Names each box by the phrase before it, or by the one after it where the answer is written that way."""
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


def annotated(conversation: Conversation, annotation: Annotation) -> Conversation:
    if len(conversation.images) != 1:
        cause = f"the row has boxes and {counted(len(conversation.images), 'image')}"
        raise invalid(cause, "give each such row exactly one image")
    if conversation.rejected:
        raise invalid("a preference pair has structured boxes", "write both answers out as text")
    return replace(conversation, annotation=annotation)
