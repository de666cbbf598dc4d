"""Qwen2.5-VL, whose tower mostly sees windows."""

from ..recipe import Keys
from .qwen2_vl import Qwen2VL


class Qwen25VL(Qwen2VL):
    projector = "qwen2.5vl_merger"
    ollama_format = "hf"

    def vision_keys(self, budget: int) -> Keys:
        windows = {"n_wa_pattern": self.vision.fullatt_block_indexes[0] + 1, "window_size": self.vision.window_size}
        return super().vision_keys(budget) | windows


RECIPE = Qwen25VL
