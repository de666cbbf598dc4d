"""This module holds bounding boxes and points, and converts them from the data's coordinates to fractions."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import RowError
from ..media.images import ImageInfo

Corners = tuple[float, float, float, float]  # left, top, right, bottom; a point has no width and no height
WHOLE_IMAGE: Corners = (0, 0, 1, 1)
REF_TAG, BOX_TAG = "<ref-object>", "<bbox>"  # ms-swift's placeholders
OVERHANG = 0.01  # of a side, or one pixel: how far labelling tools let a box pass the edge
NUMBER = r"\s*(-?\d{1,9}(?:\.\d+)?)\s*"


class Box(NamedTuple):
    label: str
    corners: Corners


@dataclass(frozen=True, slots=True)
class Annotation:
    """Lists the objects in a row's one image. In an `Example`, corners are fractions of the upright image."""

    boxes: tuple[Box, ...]
    crowds: tuple[Box, ...] = ()  # regions of objects that nobody told apart: neither trained nor scored
    scale: float | None = None  # the coordinate of the right and bottom edges; None for pixels
    frame: str | None = None  # "stored" or "upright", if the user said which
    size: tuple[float, float] | None = None  # the width and height that the data declares
    refs: tuple[str, ...] = ()  # for the REF_TAGs in the row's text
    inline: bool = False  # the boxes fill BOX_TAGs in the row's own text, rather than making up its answer


def upright(annotation: Annotation, info: ImageInfo) -> Annotation:
    """Returns the annotation with its corners as fractions of the image, after the image's EXIF rotation."""
    if not annotation.boxes and not annotation.crowds:
        return annotation
    if info.frames:
        raise RowError("invalid box", "the row has boxes and a video", "give the frame that was labelled as an image")
    if info.is_drawn and annotation.scale is None:
        info = _as_labelled(annotation, info)
    if info.stored_size:
        info = replace(info, width=info.stored_size[0], height=info.stored_size[1])
    stored = _is_stored(annotation, info)
    size = _stored_size(info) if stored else (info.width, info.height)
    if annotation.scale is None and annotation.size is not None and annotation.size != size:
        cause = "the boxes are for {:g}x{:g} pixels, but the image is {:g}x{:g}".format(*annotation.size, *size)
        fix = "use the image that was labelled, or scale the boxes and the declared size to this one"
        turned = annotation.size == size[::-1] and info.orientation >= 5
        raise RowError("invalid box", cause, "leave out --box-frame" if turned else fix)

    def convert(boxes: tuple[Box, ...]) -> tuple[Box, ...]:
        turn = info.orientation if stored else 1
        return tuple(Box(box.label, _oriented(_fractions(box, annotation.scale, size), turn)) for box in boxes)

    boxes, crowds = convert(annotation.boxes), convert(annotation.crowds)
    return replace(annotation, boxes=boxes, crowds=crowds, scale=1, frame="upright", size=None)


def _as_labelled(annotation: Annotation, page: ImageInfo) -> ImageInfo:
    """Gives a PDF's page, which has no pixels, the size that it was drawn at for labelling."""
    if annotation.size is None:
        cause = "the boxes are in pixels, but a PDF's page has none"
        raise RowError("invalid box", cause, "give the width and height that they are for, or boxes from 0 to 1")
    width, height = annotation.size
    has_its_shape = abs(width * page.height - height * page.width) <= OVERHANG * width * page.height
    return replace(page, width=width, height=height) if has_its_shape else page  # type: ignore[arg-type]


def _stored_size(info: ImageInfo) -> tuple[int, int]:
    return (info.height, info.width) if info.orientation >= 5 else (info.width, info.height)


def _is_stored(annotation: Annotation, info: ImageInfo) -> bool:
    """Says whether the boxes are for the pixels as stored, before EXIF rotation. It raises if nothing tells."""
    if info.orientation == 1 or annotation.frame:
        return annotation.frame == "stored"
    stored, seen = _stored_size(info), (info.width, info.height)
    if stored != seen and annotation.size in (stored, seen):
        return annotation.size == stored
    raise RowError(
        "unknown box frame",
        f"the image has EXIF orientation {info.orientation}, and nothing says if it was turned before it was labelled",
        "use --box-frame upright if the labelling tool showed it upright, or --box-frame stored if it ignored EXIF",
    )


def _fractions(box: Box, scale: float | None, size: tuple[int, int]) -> Corners:
    width, height = (scale, scale) if scale else size
    x0, y0, x1, y1 = box.corners
    corners = (x0 / width, y0 / height, x1 / width, y1 / height)
    margins = [max(OVERHANG, 1 / side) for side in size] * 2
    inside = _clamped(corners) if is_point(corners) else clipped(corners)
    if inside is None or any(abs(a - b) > margin + 1e-9 for a, b, margin in zip(corners, inside, margins)):
        raise RowError(
            "invalid box",
            f"the box of {box.label!r}, from ({x0:g}, {y0:g}) to ({x1:g}, {y1:g}), is not within {width:g}x{height:g}",
            "correct it, or check --box-format and --box-frame",
        )
    return inside


def _oriented(corners: Corners, orientation: int) -> Corners:
    """Applies an EXIF orientation, each of which is a swap of the axes, or none, followed by flips."""
    x0, y0, x1, y1 = corners
    if orientation >= 5:
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (2, 3, 6, 7):
        x0, x1 = 1 - x1, 1 - x0
    if orientation in (3, 4, 7, 8):
        y0, y1 = 1 - y1, 1 - y0
    return x0, y0, x1, y1


def is_point(corners: Corners) -> bool:
    return corners[:2] == corners[2:]


def clipped(corners: Corners) -> Corners | None:
    """Returns the part of a box that lies within 0 to 1, or None if no part does."""
    x0, y0, x1, y1 = inside = _clamped(corners)
    is_visible = inside == corners if is_point(corners) else x0 < x1 and y0 < y1
    return inside if is_visible else None


def _clamped(corners: Corners) -> Corners:
    x0, y0, x1, y1 = (min(max(value, 0.0), 1.0) for value in corners)
    return x0, y0, x1, y1


def into(window: Corners, corners: Corners) -> Corners:
    """Converts corners from fractions of the image to fractions of a window on it."""
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    x0, y0, x1, y1 = corners
    return (x0 - left) / width, (y0 - top) / height, (x1 - left) / width, (y1 - top) / height


def out_of(window: Corners, corners: Corners) -> Corners:
    """Converts corners from fractions of a window back to fractions of the image."""
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    x0, y0, x1, y1 = corners
    return left + x0 * width, top + y0 * height, left + x1 * width, top + y1 * height
