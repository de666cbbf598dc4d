"""How a model writes boxes. A family with a convention of its own has a subclass in its folder."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .annotation import Box, Corners, is_point

if TYPE_CHECKING:
    from ..imaging import Geometry

NUMBER = r"\s*(-?\d{1,9}(?:\.\d+)?)\s*"


class BoxStyle:
    """A JSON list of `bbox_2d` or `point_2d` and `label`, from 0 to 1000.

    Corners come and go as fractions of what the model sees.
    """

    in_pixels = False  # so the numbers change when the image is resized
    box_key, point_key = "bbox_2d", "point_2d"

    def extent(self, geometry: "Geometry") -> tuple[int, int]:
        """The whole numbers that stand for the right and the bottom edge."""
        return 1000, 1000

    def write_box(self, corners: Corners, geometry: "Geometry") -> str:
        return str(self.rounded(corners, geometry))

    def write_ref(self, phrase: str) -> str:
        return phrase

    def write(self, boxes: Sequence[Box], geometry: "Geometry") -> str:
        items = [
            {self.point_key if is_point(corners) else self.box_key: self.rounded(corners, geometry), "label": label}
            for label, corners in boxes
        ]
        return json.dumps(items, ensure_ascii=False)

    def parse(self, text: str, geometry: "Geometry") -> list[Box]:
        """Every whole box in the text, which may have prose or a code fence around it, or be cut short."""
        boxes = []
        for item in _json_objects(text):
            numbers = item.get(self.box_key, item.get("bbox", item.get(self.point_key)))
            if _are_numbers(numbers, 4 if item.keys() & {self.box_key, "bbox"} else 2):
                boxes.append(Box(str(item.get("label", "")), self.fractions(numbers, geometry)))
        return boxes

    def rounded(self, corners: Corners, geometry: "Geometry") -> list[int]:
        """At least one step wide and high, so that a tiny object keeps an area. A point is two numbers."""
        width, height = self.extent(geometry)
        x0, y0, x1, y1 = (round(value * side) for value, side in zip(corners, (width, height) * 2))
        x0, y0 = min(x0, width - 1), min(y0, height - 1)
        return [x0, y0] if is_point(corners) else [x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)]

    def fractions(self, numbers: Any, geometry: "Geometry") -> Corners:
        four = numbers if len(numbers) == 4 else [*numbers, *numbers]
        x0, y0, x1, y1 = (float(value) / side for value, side in zip(four, self.extent(geometry) * 2))
        return x0, y0, x1, y1


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder(strict=False, parse_int=float)
    for opening in re.finditer(r'\{\s*"', text):
        try:
            yield decoder.raw_decode(text, opening.start())[0]
        except (ValueError, RecursionError):
            continue  # a model's answer need not be JSON


def _are_numbers(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(type(n) is float and math.isfinite(n) for n in value)
