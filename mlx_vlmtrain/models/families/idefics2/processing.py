"""An image is one crop, or its four quarters and then the whole. Crops are never padded, so none needs a patch mask."""

from typing import Any

from PIL import Image

from ....data.image_processor import Crop, Geometry, ImageProcessor
from ...family import ImageSettings
from ..idefics3.processing import BOUNDARY


class ResampledImageProcessor(ImageProcessor):
    image_token = "<image>"
    end_of_turn = "<end_of_utterance>"
    markup_tokens = BOUNDARY

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.idefics2.image_processing_pil_idefics2 import Idefics2ImageProcessorPil

        super().__init__(Idefics2ImageProcessorPil(**settings.values))
        self.fewest_image_tokens = config.perceiver_config.resampler_n_latents
        self._patch = config.vision_config.patch_size

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        split = self.processor.do_image_splitting and min(width, height) > 1
        split = split and (not budget or 5 * self.fewest_image_tokens <= budget)
        return Geometry(tuple(self._crop(x1 - x0, y1 - y0) for x0, y0, x1, y1 in _boxes(width, height, split)))

    def crop(self, image: Image.Image, geometry: Geometry) -> list[Image.Image]:
        boxes = _boxes(*image.size, split=len(geometry.crops) > 1)
        return [self.resize(image.crop(box), crop.width, crop.height) for box, crop in zip(boxes, geometry.crops)]

    def seen_size(self, width: int, height: int, geometry: Geometry) -> tuple[int, int]:
        parts = 2 if len(geometry.crops) > 1 else 1
        return parts * geometry.crops[0].width, parts * geometry.crops[0].height

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        # Neighbouring images share a boundary, and a word after one gets a space.
        opening = "" if before.endswith(BOUNDARY) else BOUNDARY
        space = " " if after[:1].strip() not in ("", "<") else ""
        return opening + (self.image_token + BOUNDARY) * len(geometry.crops) + space

    def budget_settings(self, budget: int) -> dict[str, Any]:
        return {"do_image_splitting": False} if budget < 5 * self.fewest_image_tokens else {}

    def _crop(self, width: int, height: int) -> Crop:
        if self.processor.do_resize:
            least, most = self.processor.size["shortest_edge"], self.processor.size["longest_edge"]
            aspect = width / height
            if max(width, height) > most:
                width, height = (most, int(most / aspect)) if width >= height else (int(most * aspect), most)
            width, height = max(width, least), max(height, least)
        return Crop(max(width, self._patch), max(height, self._patch), self.fewest_image_tokens)


def _boxes(width: int, height: int, split: bool) -> list[tuple[int, int, int, int]]:
    x, y = width // 2, height // 2
    quarters = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    return [*(quarters if split else []), (0, 0, width, height)]
