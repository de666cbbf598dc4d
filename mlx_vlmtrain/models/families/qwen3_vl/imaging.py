"""Qwen2-VL's images, with boxes as JSON from 0 to 1000."""

from ....data.boxes.box_style import BoxStyle
from ..qwen2_vl.imaging import QwenImaging


class Qwen3Imaging(QwenImaging):
    box_style = BoxStyle()
