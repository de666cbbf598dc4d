"""This module prepares images for LLaVA 1.5, and writes its boxes."""

import re
from collections.abc import Sequence
from typing import Any

from PIL import Image

from ....data.boxes import NUMBER, Box, Corners
from ....data.image_processor import BoxStyle, Crop, Geometry, ImageProcessor
from ....errors import InputError
from ...family import ImageSettings

_BOX = re.compile(rf"(.*?)\[{NUMBER},{NUMBER}(?:,{NUMBER},{NUMBER})?\]")
LONGEST_STRIP = 100  # times its width; scaling all of a longer one up would take gigabytes
LARGEST_SQUARE = 8192  # pixels a side; so would padding a longer image to a square


class FractionBoxes(BoxStyle):
    """Writes a box as four fractions of the square that the model sees, and a point as two."""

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


class LlavaImageProcessor(ImageProcessor):
    """Scales an image by its short side, and keeps its centre."""

    image_token = "<image>"
    closing_tokens = 0
    box_style = FractionBoxes()

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import CLIPImageProcessorPil

        super().__init__(CLIPImageProcessorPil(**settings.values))
        self._settings, self._vision = settings, config.vision_config
        size = self.processor.crop_size if self.processor.do_center_crop else self.processor.size
        self._width, self._height = (size.get(side) or size.get("shortest_edge") for side in ("width", "height"))
        self._class_token = config.vision_feature_select_strategy != "default"
        self.fewest_image_tokens = (self._vision.image_size // self._vision.patch_size) ** 2 + self._class_token

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        # Checked here, not on loading, since data without images never meets the table.
        patch, allowed = self._vision.patch_size, self._vision.image_size
        if (self._width // patch, self._height // patch) != (allowed // patch,) * 2:
            needed = (self._width // patch) * (self._height // patch) + 1
            raise InputError(
                f"{self._settings.file} makes {self._width}x{self._height} px images, which need {needed} positions, "
                f"but the tower in {self._settings.config_file} is for {allowed} px and its table has "
                f"{(allowed // patch) ** 2 + 1}. "
                f"Set size and crop_size to {allowed}, the largest and only size allowed."
            )
        return Geometry((Crop(self._width, self._height, self.fewest_image_tokens),))

    def window(self, width: int, height: int) -> Corners:
        """Returns the part of the image that is kept, which reaches beyond it where `crop` pads."""
        size, crop = (width, height), (self._width, self._height)
        padded = (max(size), max(size)) if getattr(self.processor, "do_pad", False) else size
        resized = self._resized(padded)
        spans = []
        for axis in (0, 1):
            start, margin = (resized[axis] - crop[axis]) // 2, (padded[axis] - size[axis]) // 2
            edges = (start, start + crop[axis])
            spans.append([(edge * padded[axis] / resized[axis] - margin) / size[axis] for edge in edges])
        (x0, x1), (y0, y1) = spans
        return x0, y0, x1, y1

    def crop(self, image: Image.Image, geometry: Geometry) -> list[Image.Image]:
        settings = self.processor
        if getattr(settings, "do_pad", False):  # the original LLaVA's way: pad to a square, with the mean colour
            longest = max(image.size)
            if longest > LARGEST_SQUARE:
                image = self.resize(image, *(max(side * LARGEST_SQUARE // longest, 1) for side in image.size))
            square = Image.new("RGB", (max(image.size),) * 2, tuple(int(255 * mean) for mean in settings.image_mean))
            square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
            image = square
        if settings.do_resize and settings.size.get("shortest_edge"):
            image = _centre(image, *(min(side, LONGEST_STRIP * min(image.size)) for side in image.size))
        image = self.resize(image, *self._resized(image.size))
        return [_centre(image, self._width, self._height)]

    def _resized(self, size: tuple[int, int]) -> list[int]:
        if not self.processor.do_resize:
            return list(size)
        wanted = self.processor.size
        if wanted.get("shortest_edge"):
            return [int(wanted["shortest_edge"] * side / min(size)) for side in size]
        return [wanted["width"], wanted["height"]]


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
