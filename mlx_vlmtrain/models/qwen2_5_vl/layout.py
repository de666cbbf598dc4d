"""Qwen2-VL's images, with boxes as JSON in pixels of the resized image."""

from ...data.box_style import BoxStyle
from ...data.layout import Geometry
from ..qwen2_vl.layout import QwenLayout


class PixelBoxes(BoxStyle):
    in_pixels = True

    def extent(self, geometry: Geometry) -> tuple[int, int]:
        (crop,) = geometry.crops
        return crop.width, crop.height


class Qwen25Layout(QwenLayout):
    box_style = PixelBoxes()
