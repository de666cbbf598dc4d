"""Qwen2-VL's images, with boxes as JSON from 0 to 1000."""

from ...data.box_style import BoxStyle
from ..qwen2_vl.layout import QwenLayout


class Qwen3Layout(QwenLayout):
    box_style = BoxStyle()
