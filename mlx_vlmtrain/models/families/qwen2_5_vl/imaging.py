"""Qwen2-VL's images, with boxes as JSON in pixels of the resized image."""

from ....data.boxes.box_style import BoxStyle
from ....data.imaging import Geometry
from ..qwen2_vl.imaging import QwenImaging


class PixelBoxes(BoxStyle):
    in_pixels = True

    def extent(self, geometry: Geometry) -> tuple[int, int]:
        (crop,) = geometry.crops
        return crop.width, crop.height


class Qwen25Imaging(QwenImaging):
    box_style = PixelBoxes()
