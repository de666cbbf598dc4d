"""Qwen2.5-VL writes boxes as JSON, in pixels of the resized image."""

from ....data.boxes.box_style import BoxStyle
from ....data.imaging import Geometry


class PixelBoxes(BoxStyle):
    in_pixels = True

    def extent(self, geometry: Geometry) -> tuple[int, int]:
        (crop,) = geometry.crops
        return crop.width, crop.height
