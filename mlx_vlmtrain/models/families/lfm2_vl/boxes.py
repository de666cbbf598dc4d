"""The smaller LFM2.5-VL models write a JSON list of `label` and `bbox`, in fractions of the image."""

import json
from collections.abc import Sequence
from typing import Any

from ....data.boxes.annotation import Box, Corners, is_point
from ....data.boxes.box_style import BoxStyle
from ....data.imaging import Geometry

STEPS = 1000


class JsonFractionBoxes(BoxStyle):
    box_key, point_key = "bbox", "point"

    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        return str(self._numbers(corners, geometry))

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        items = [
            {"label": label, self.point_key if is_point(corners) else self.box_key: self._numbers(corners, geometry)}
            for label, corners in boxes
        ]
        return json.dumps(items, ensure_ascii=False)

    def fractions(self, numbers: Any, geometry: Geometry) -> Corners:
        return super().fractions([number * STEPS for number in numbers], geometry)

    def _numbers(self, corners: Corners, geometry: Geometry) -> list[float]:
        return [number / STEPS for number in self.rounded(corners, geometry)]
