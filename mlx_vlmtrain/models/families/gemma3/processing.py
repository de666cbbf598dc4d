"""An image is squashed to one square, whatever its shape."""

from typing import Any

from ....data.image_processor import Crop, Geometry, ImageProcessor
from ....errors import InputError
from ...family import ImageSettings


class SquashedImageProcessor(ImageProcessor):
    image_token = "<image_soft_token>"
    template_token = "<start_of_image>"
    end_of_turn = "<end_of_turn>"
    markup_tokens = r"<(start|end)_of_image>|<mask>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        super().__init__(Gemma3ImageProcessorPil(**settings.values))
        self._settings, self._side = settings, config.vision_config.image_size
        self.fewest_image_tokens = config.mm_tokens_per_image

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        size, file = self.processor.size, self._settings.file
        if self.processor.do_pan_and_scan:
            raise InputError(f"{file} turns on do_pan_and_scan, which is not supported. Set it to false.")
        if (size.get("width"), size.get("height")) != (self._side,) * 2:
            raise InputError(
                f"{file} makes {size.get('width')}x{size.get('height')} px images, but the tower in "
                f"{self._settings.config_file} is for {self._side} px. Set size to that."
            )
        return Geometry((Crop(self._side, self._side, self.fewest_image_tokens),))

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        return f"\n\n<start_of_image>{self.image_token}<end_of_image>\n\n"
