"""Qwen2-VL marks a phrase and its box with tokens of their own, and counts from 0 to 1000."""

import re
from collections.abc import Sequence

from ....data.boxes.annotation import Box, Corners
from ....data.boxes.box_style import NUMBER, BoxStyle
from ....data.imaging import Geometry

_REF_OR_BOX = re.compile(
    rf"<\|object_ref_start\|>(.*?)<\|object_ref_end\|>|\({NUMBER},{NUMBER}\)\s*,\s*\({NUMBER},{NUMBER}\)"
    rf"|\({NUMBER},{NUMBER}\)\s*<\|box_end\|>"  # a point
)


class TokenBoxes(BoxStyle):
    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        numbers = self.rounded(corners, geometry)
        pairs = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2]))
        return f"<|box_start|>{pairs}<|box_end|>"

    def write_ref(self, phrase: str) -> str:
        return f"<|object_ref_start|>{phrase}<|object_ref_end|>"

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return "\n".join(self.write_ref(box.label) + self.write_box(box.corners, geometry) for box in boxes)

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        boxes, label = [], ""
        for phrase, *numbers in _REF_OR_BOX.findall(text):
            if any(numbers):  # one phrase may have several boxes
                boxes.append(Box(label, self.fractions(list(filter(None, numbers)), geometry)))
            else:
                label = phrase
        return boxes
