"""This module describes Gemma 3 to llama.cpp, with a base class that Gemma 4 shares."""

import math
from typing import Any

from ...gguf_recipe import LAYER, GgufRecipe, Keys, Names, plus_one
from ...network import Tensors

_LAYERS_OF_27B = 62


class GemmaRecipe(GgufRecipe):
    tokenizer = "character_pairs"
    float32_matrices = (*GgufRecipe.float32_matrices, "mm.input_projection")

    @property
    def rope(self) -> dict[str, Any]:
        return self.text.rope_parameters["full_attention"]

    @property
    def is_sliding(self) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.text.layer_types]

    def decoder_names(self) -> Names:
        return super().decoder_names() | {
            LAYER + "post_attention_layernorm": r"blk.\1.post_attention_norm",
            LAYER + "pre_feedforward_layernorm": r"blk.\1.ffn_norm",
            LAYER + "post_feedforward_layernorm": r"blk.\1.post_ffw_norm",
        }

    def decoder_keys(self) -> Keys:
        sliding = self.text.rope_parameters["sliding_attention"]
        if sliding["rope_type"] != "default":
            raise self.refusal(f"the positions in its windows are scaled by {sliding['rope_type']}")
        return super().decoder_keys() | {
            "attention.sliding_window": self.text.sliding_window,
            "rope.freq_base_swa": float(sliding["rope_theta"]),
        }


class Gemma3Recipe(GemmaRecipe):
    architecture = "gemma3"
    projector = "gemma3"
    rope_types = ("default", "linear")
    around_image = "\n\n"

    def vision_names(self) -> Names:
        return super().vision_names() | {
            r"projector\.mm_input_projection_weight": "mm.input_projection.weight",
            r"projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
        }

    def decoder_keys(self) -> Keys:
        period = [*self.is_sliding, False].index(False) + 1
        if self.is_sliding != [(layer + 1) % period > 0 for layer in range(len(self.is_sliding))]:
            raise self.refusal("llama.cpp needs its layer_types to repeat at even steps")
        keys = super().decoder_keys() | {"attention.sliding_window_pattern": period}
        if self.rope["rope_type"] == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(self.rope["factor"])}
        return keys

    def vision_keys(self, budget: int) -> Keys:
        side = self.vision.image_size
        pool = side // self.vision.patch_size // math.isqrt(self.config.mm_tokens_per_image)
        return super().vision_keys(budget) | {"image_size": side, "projector.scale_factor": pool}

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        # llama.cpp has no key for the scale of attention, so the queries' norm makes up for the one that it assumes.
        text = self.text
        is_27b = text.num_hidden_layers == _LAYERS_OF_27B
        assumed = text.hidden_size // text.num_attention_heads if is_27b else self.head_width
        result = super().decoder_tensors(tensors)
        for name, tensor in result.items():
            if name.endswith("norm.weight"):
                factor = (assumed / text.query_pre_attn_scalar) ** 0.5 if "attn_q_norm" in name else 1
                result[name] = plus_one(tensor) * factor
        return result

    def vision_tensors(self, tensors: Tensors) -> Tensors:
        result = super().vision_tensors(tensors)
        return result | {"mm.soft_emb_norm.weight": plus_one(result["mm.soft_emb_norm.weight"])}
