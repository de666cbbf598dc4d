"""LLaVA 1.5 writes a box as four fractions of the square that it sees, and a point as two."""

import re
from collections.abc import Sequence

from ....data.boxes.annotation import Box, Corners
from ....data.boxes.box_style import NUMBER, BoxStyle
from ....data.imaging import Geometry

_BOX = re.compile(rf"(.*?)\[{NUMBER},{NUMBER}(?:,{NUMBER},{NUMBER})?\]")


class FractionBoxes(BoxStyle):
    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        return f"[{', '.join(f'{number / 1000:.3f}' for number in self.rounded(corners, geometry))}]"

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return "\n".join(f"{box.label}: {self.write_box(box.corners, geometry)}" for box in boxes)

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        return [
            Box(
                label.lstrip(",; ").rstrip().removesuffix(":"), (float(x0), float(y0), float(x1 or x0), float(y1 or y0))
            )
            for label, x0, y0, x1, y1 in _BOX.findall(text)
        ]
