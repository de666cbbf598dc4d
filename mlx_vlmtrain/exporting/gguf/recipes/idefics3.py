"""SmolVLM and Idefics3."""

from typing import Any

import mlx.core as mx
import numpy as np

from ....models.pretrained.pretrained import Pretrained
from ....models.tensors import Tensors
from ..recipe import Keys, Names, Recipe, paired_for_rotation


class Idefics3(Recipe):
    projector = "idefics3"
    ollama_format = "gguf"
    rope_types = ("default", "llama3")

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        self.architecture = "qwen2" if self.text.model_type == "qwen2" else "llama"

    def vision_names(self) -> Names:
        return super().vision_names() | {r"projector\.modality_projection\.proj": "mm.model.fc"}

    def vision_keys(self, budget: int) -> Keys:
        processor, settings = self.pretrained.imaging.processor, self.pretrained.imaging.budget_settings(budget)
        side, is_tiled = processor.max_image_size["longest_edge"], "size" in settings and processor.do_image_splitting
        return super().vision_keys(budget) | {
            "image_size": side,
            "projector.scale_factor": self.pretrained.config.scale_factor,
            # With any size but 0, llama.cpp cuts at least one tile, and shows it before the whole picture.
            "preproc_image_size": settings["size"]["longest_edge"] if is_tiled else 0,
        }

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        result = super().decoder_tensors(tensors)
        if self.rope["rope_type"] == "llama3":
            result["rope_freqs.weight"] = mx.array(_llama3_slowing(self.rope, self.head_width), mx.float32)
        return paired_for_rotation(result, self.head_width) if self.architecture == "llama" else result


def _llama3_slowing(rope: dict[str, Any], width: int) -> np.ndarray:
    """What each frequency is divided by: nothing for short waves, `factor` for long ones, and a blend between."""
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    )
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])


RECIPE = Idefics3
