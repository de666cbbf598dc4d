"""Gemma 4 writes boxes as JSON in a code fence, from 0 to 1000, with y before x."""

from collections.abc import Sequence

from ....data.boxes.annotation import Box, Corners
from ....data.boxes.box_style import BoxStyle
from ....data.imaging import Geometry


class RowFirstBoxes(BoxStyle):
    box_key, point_key = "box_2d", "point"

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return f"```json\n{super().write(boxes, geometry)}\n```"

    def rounded(self, corners: Corners, geometry: Geometry) -> list[int]:
        return super().rounded(_turned(corners), geometry)

    def fractions(self, numbers: Sequence[float], geometry: Geometry) -> Corners:
        return _turned(super().fractions(numbers, geometry))


def _turned(corners: Corners) -> Corners:
    x0, y0, x1, y1 = corners
    return y0, x0, y1, x1
