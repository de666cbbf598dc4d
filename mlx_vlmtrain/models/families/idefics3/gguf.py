"""This module describes SmolVLM and Idefics3 to llama.cpp."""

from typing import Any

import mlx.core as mx

from ....data.render import Renderer
from ...gguf_recipe import GgufRecipe, Keys, Names, paired_for_rotation
from ...layers.rotary import Rotary, inverse_frequencies
from ...network import Tensors


class Idefics3Recipe(GgufRecipe):
    projector = "idefics3"
    rope_types = ("default", "llama3")

    def __init__(self, name: str, config: Any, renderer: Renderer) -> None:
        super().__init__(name, config, renderer)
        self.architecture = "qwen2" if self.text.model_type == "qwen2" else "llama"

    def vision_names(self) -> Names:
        return super().vision_names() | {r"projector\.modality_projection\.proj": "mm.model.fc"}

    def vision_keys(self, budget: int) -> Keys:
        processor, settings = self.image_processor.processor, self.image_processor.budget_settings(budget)
        side, is_tiled = processor.max_image_size["longest_edge"], "size" in settings and processor.do_image_splitting
        return super().vision_keys(budget) | {
            "image_size": side,
            "projector.scale_factor": self.config.scale_factor,
            # With any size but 0, llama.cpp cuts at least one tile, and shows it before the whole picture.
            "preproc_image_size": settings["size"]["longest_edge"] if is_tiled else 0,
        }

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        result = super().decoder_tensors(tensors)
        if self.rope["rope_type"] == "llama3":
            plain = inverse_frequencies(self.head_width, self.rope["rope_theta"])
            result["rope_freqs.weight"] = mx.array(plain / Rotary(self.rope, self.head_width).frequencies, mx.float32)
        return paired_for_rotation(result, self.head_width) if self.architecture == "llama" else result
