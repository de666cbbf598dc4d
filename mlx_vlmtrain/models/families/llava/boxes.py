"""LLaVA 1.5 writes a box as four fractions of the square that it sees."""

import re
from collections.abc import Sequence
from typing import Any

from ....data.boxes.annotation import Box, Corners
from ....data.boxes.box_style import NUMBER, BoxStyle
from ....data.imaging import Geometry

_BOX = re.compile(rf"(.*?)\[{NUMBER},{NUMBER},{NUMBER},{NUMBER}\]")


class FractionBoxes(BoxStyle):
    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        return "[{:.3f}, {:.3f}, {:.3f}, {:.3f}]".format(*self.fractions(self.rounded(corners, geometry), geometry))

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return "\n".join(f"{box.label}: {self.write_box(box.corners, geometry)}" for box in boxes)

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        return [
            Box(label.lstrip(",; ").rstrip().removesuffix(":"), (float(x0), float(y0), float(x1), float(y1)))
            for label, x0, y0, x1, y1 in _BOX.findall(text)
        ]


def centre_window(settings: Any, size: tuple[int, int], crop: tuple[int, int]) -> Corners:
    """What `SquareLayout.crop` keeps of an image. Where it pads, the window reaches past the image."""
    padded = (max(size),) * 2 if getattr(settings, "do_pad", False) else size
    resized = list(padded)
    if settings.do_resize and (edge := settings.size.get("shortest_edge")):
        resized = [int(edge * side / min(padded)) for side in padded]
    elif settings.do_resize:
        resized = [settings.size["width"], settings.size["height"]]

    def span(axis: int) -> tuple[float, float]:
        start, margin = (resized[axis] - crop[axis]) // 2, (padded[axis] - size[axis]) // 2
        low, high = ((at * padded[axis] / resized[axis] - margin) / size[axis] for at in (start, start + crop[axis]))
        return low, high

    (x0, x1), (y0, y1) = span(0), span(1)
    return x0, y0, x1, y1
