"""LabelMe: a JSON file of shapes for each picture, in pixels, and of flags for the whole picture."""

import math
from dataclasses import replace
from typing import Any

from ...data.boxes import Annotation
from ..layouts import objects
from ..source import Reading


def fits(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list) and "imagePath" in document


def label(document: dict[str, Any]) -> str:
    """Returns the flags that are set, or else the text that AnyLabeling keeps for a picture."""
    flags = document.get("flags") if isinstance(document.get("flags"), dict) else {}
    return ", ".join(name for name, is_set in (flags or {}).items() if is_set) or str(document.get("description") or "")


def annotation(document: dict[str, Any], reading: Reading) -> Annotation:
    objects.require_format("xyxy", "LabelMe's boxes", reading)
    shapes = [shape if isinstance(shape, dict) else {} for shape in document["shapes"]]
    if label(document) and not reading.unused_inputs.is_ignored("flags"):
        reading.unused_inputs.remark(
            "LabelMe's shapes are trained, and not its 'flags'. --columns answer=flags trains those."
        )
    boxes, labels = [_corners(shape, reading) for shape in shapes], [shape.get("label") for shape in shapes]
    size = objects.declared_size(document.get("imageWidth"), document.get("imageHeight"))
    return replace(objects.annotation(boxes, labels, [], "xyxy", reading), size=size)


def _corners(shape: dict[str, Any], reading: Reading) -> list[float]:
    points, kind = objects.items(shape.get("points"), "a shape's points"), shape.get("shape_type") or "polygon"
    corners = objects.enclosing(points)
    if kind not in ("rectangle", "point"):
        reading.unused_inputs.remark("LabelMe's polygons, lines and circles are trained as the boxes around them.")
    if kind == "circle" and len(points) == 2:  # its centre, and a point on its edge
        (x, y), radius = objects.enclosing(points[:1]), math.dist(corners[:2], corners[2:])
        return [x - radius, y - radius, x + radius, y + radius]
    return corners
