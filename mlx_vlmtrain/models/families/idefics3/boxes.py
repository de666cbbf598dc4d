"""granite-docling writes a box as four marks from 0 to 500, inside a tag that names what it holds."""

import re
from collections.abc import Sequence

from ....data.boxes.annotation import Box, Corners
from ....data.boxes.box_style import BoxStyle
from ....data.imaging import Geometry

_BOX = re.compile(r"<(?!loc_)([^<>/][^<>]*)>" + r"<loc_(\d{1,9})>" * 4)


class DocTagBoxes(BoxStyle):
    def extent(self, geometry: Geometry) -> tuple[int, int]:
        return 500, 500

    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        numbers = self.rounded(corners, geometry)
        return "".join(f"<loc_{number}>" for number in (numbers * 2)[:4])  # a point is a box with no size

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        lines = (f"<{label}>{self.write_box(corners, geometry)}</{label}>\n" for label, corners in boxes)
        return f"<doctag>{''.join(lines)}</doctag>"

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        return [Box(label, self.fractions(numbers, geometry)) for label, *numbers in _BOX.findall(text)]
