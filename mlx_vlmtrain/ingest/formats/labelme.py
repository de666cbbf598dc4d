"""Reads LabelMe's JSON file for each picture, which has shapes in pixels, and flags for the whole picture."""

import math
import re
from typing import Any

from ...data.boxes import Annotation
from ...errors import RowError
from .. import objects
from ..source import Reading
from ..values import JsonParser, parsed_texts
from .data_file import SidecarFormat, SidecarReader, Sidecars, sample_texts

_HAS_SHAPES = re.compile(r'"shapes"\s*:\s*\[\s*\{')


def _reader(sidecars: Sidecars) -> SidecarReader | None:
    """Reads the shapes, or the flags if no picture has a shape or --columns asks for them."""
    reading, documents = sidecars.reading, parsed_texts(sidecars.sample)
    if not documents or not all(map(_fits, documents)) or sidecars.role == "answer":
        return None
    column = reading.options.named_column("answer")
    texts = (text for path in sidecars.paths for text in sample_texts([path], reading))
    if column == "flags" or not (sidecars.role == "boxes" or any(map(_HAS_SHAPES.search, texts))):
        return SidecarReader("LabelMe flags", lambda text: [{column or "label": _label(_parsed(text))}])
    return SidecarReader("LabelMe boxes", lambda text: [{"objects": _annotation(_parsed(text), reading)}])


def _fits(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list) and "imagePath" in document


def _parsed(text: str) -> dict[str, Any]:
    document = JsonParser().parse(text)
    if not _fits(document):
        raise RowError("not a row", "the file is not LabelMe's, as the others are", "save it again from LabelMe")
    return document


def _label(document: dict[str, Any]) -> str:
    """Returns the flags that are set, or else the text that AnyLabeling keeps for a picture."""
    flags = document.get("flags") if isinstance(document.get("flags"), dict) else {}
    return ", ".join(name for name, is_set in (flags or {}).items() if is_set) or str(document.get("description") or "")


def _annotation(document: dict[str, Any], reading: Reading) -> Annotation:
    objects.require_format("xyxy", "LabelMe's boxes", reading)
    shapes = [shape if isinstance(shape, dict) else {} for shape in document["shapes"]]
    if _label(document) and not reading.unused_inputs.is_ignored("flags"):
        reading.unused_inputs.remark(
            "LabelMe's shapes are trained, and not its 'flags'. --columns answer=flags trains those."
        )
    boxes, labels = [_corners(shape, reading) for shape in shapes], [shape.get("label") for shape in shapes]
    size = objects.declared_size(document.get("imageWidth"), document.get("imageHeight"))
    return objects.annotation(boxes, labels, [], "xyxy", reading, size)


def _corners(shape: dict[str, Any], reading: Reading) -> list[float]:
    points, kind = objects.items(shape.get("points"), "a shape's points"), shape.get("shape_type") or "polygon"
    corners = objects.enclosing(points)
    if kind not in ("rectangle", "point"):
        reading.unused_inputs.remark("LabelMe's polygons, lines and circles are trained as the boxes around them.")
    if kind == "circle" and len(points) == 2:  # its centre, and a point on its edge
        (x, y), radius = objects.enclosing(points[:1]), math.dist(corners[:2], corners[2:])
        return [x - radius, y - radius, x + radius, y + radius]
    return corners


FORMAT = SidecarFormat(".json", _reader)
