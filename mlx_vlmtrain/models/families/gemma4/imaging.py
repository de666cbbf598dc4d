"""An image keeps its shape, and is scaled up or down to the area of one of a few budgets."""

from typing import Any

import numpy as np
from PIL import Image

from ....data.imaging import Crop, Geometry, Imaging
from ....errors import InputError
from ...family import ImageSettings
from .boxes import RowFirstBoxes

BUDGETS = (70, 140, 280, 560, 1120)  # in tokens: the model was trained on these alone


class BudgetImaging(Imaging):
    image_token = "<|image|>"
    end_of_turn = "<turn|>"
    start_of_reasoning, end_of_reasoning = "<|channel>", "<channel|>"
    content_tokens = frozenset(("<|channel>", "<channel|>"))
    markup_tokens = r"<\|(image|audio|video|tool\w*|think|turn|\")\|?>|<(image|audio|tool\w*)\|>|<mask>"
    fewest_image_tokens = BUDGETS[0]
    box_style = RowFirstBoxes()

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as processing

        super().__init__(processing.Gemma4ImageProcessorPil(**settings.values))
        self._settings, self._vision = settings, config.vision_config
        self._size_for = processing.get_aspect_ratio_preserving_size

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        patch, pool = self._vision.patch_size, self._vision.pooling_kernel_size
        if (self.processor.patch_size, self.processor.pooling_kernel_size) != (patch, pool):
            raise InputError(
                f"{self._settings.file} has another patch_size or pooling_kernel_size than"
                f" {self._settings.config_file}. Set them to {patch} and {pool}."
            )
        height, width = self._size_for(height, width, patch, self._within(budget) * pool**2, pool)
        if max(width, height) // patch > self._vision.position_embedding_size:
            raise InputError(f"{self._settings.file} makes larger images than the tower has positions for. Restore it.")
        return Geometry((Crop(width, height, width * height // (patch * pool) ** 2),))

    def pixels(self, image: Image.Image, geometry: Geometry) -> list[np.ndarray]:
        """The processor leaves them between 0 and 1. They are centred here, before 16 bits round them."""
        return [2 * crop - 1 for crop in super().pixels(image, geometry)]

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        return f"<|image>{self.image_token}<image|>"

    def budget_settings(self, budget: int) -> dict[str, Any]:
        return dict.fromkeys(("max_soft_tokens", "image_seq_length"), self._within(budget))

    def asks_to_think(self, start: str, end: str) -> bool:
        """The prompt only says so at its start. The model then opens the block itself."""
        return "<|think|>" in start

    def _within(self, budget: int | None) -> int:
        most = min(self.processor.max_soft_tokens, budget or BUDGETS[-1])
        return max((size for size in BUDGETS if size <= most), default=BUDGETS[0])
