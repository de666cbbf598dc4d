"""Asked `Spotting:`, versions from 1.5 write each line of text, then its four corners as marks from 0 to 1000."""

import re
from collections.abc import Sequence
from typing import Any

from ....data.boxes import Box, BoxStyle, Corners
from ....data.image_processor import Geometry
from ...family import ImageSettings
from ..qwen2_vl.processing import GridImageProcessor

_CORNERS = re.compile(r"<\|LOC_(\d{1,9})\|>" * 8)
_MARKS = re.compile(r"<\|(TEXT|LOC)_\w+\|>")  # some answers also fence the text and the corners


class SpottingBoxes(BoxStyle):
    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        x0, y0, x1, y1 = (self.rounded(corners, geometry) * 2)[:4]  # a point is a box with no size
        return "".join(f"<|LOC_{number}|>" for number in (x0, y0, x1, y0, x1, y1, x0, y1))

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return "\n".join(box.label + self.write_box(box.corners, geometry) for box in boxes)

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        """A slanted line gives the upright box around it."""
        boxes, start = [], 0
        for match in _CORNERS.finditer(text):
            numbers = [int(number) for number in match.groups()]
            xs, ys = numbers[::2], numbers[1::2]
            label, start = _MARKS.sub("", text[start : match.start()]).strip(), match.end()
            boxes.append(Box(label, self.fractions([min(xs), min(ys), max(xs), max(ys)], geometry)))
        return boxes


# JOINED: Images are sized as Qwen's are, within limits of its own.


class PaddleImageProcessor(GridImageProcessor):
    image_token = "<|IMAGE_PLACEHOLDER|>"
    markup_tokens = r"<\|((IMAGE|VIDEO|AUDIO)_(START|END|PLACEHOLDER)|(image|video)_pad|(begin|end)_of_sentence)\|>"
    box_style = SpottingBoxes()
    processor_type = "PaddleOCRVLImageProcessor"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.paddleocr_vl import image_processing_pil_paddleocr_vl as theirs

        super().__init__(config, settings, theirs.PaddleOCRVLImageProcessorPil, theirs.smart_resize)
