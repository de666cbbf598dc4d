"""This module describes GLM-OCR to llama.cpp, which reads its tower as it does Qwen's."""

import mlx.core as mx

from ...gguf_recipe import BLOCK, LAYER, Keys, Names, with_queries_and_keys
from ...network import Tensors
from ..qwen2_vl.gguf import Qwen2VLRecipe


class GlmOcrRecipe(Qwen2VLRecipe):
    architecture = "glm4"
    projector = "glm4v"
    splits_qkv = False
    warnings = (
        "llama.cpp b9222 puts GLM-OCR's patches through a norm that the model lacks, for the base model too, so its "
        "answers can differ. Try some held-out pictures there.",
    )

    def decoder_names(self) -> Names:
        return super().decoder_names() | {
            LAYER + "post_self_attn_layernorm": r"blk.\1.post_attention_norm",
            LAYER + "post_mlp_layernorm": r"blk.\1.post_ffw_norm",
            LAYER + r"mlp\.gate_up_proj": r"blk.\1.ffn_up",
        }

    def vision_names(self) -> Names:
        return super().vision_names() | {
            BLOCK + r"attn\.([qk])_norm": r"v.blk.\1.attn_\2_norm",
            r"projector\.downsample": "mm.patch_merger",
            r"projector\.merger\.proj": "mm.model.fc",
            r"projector\.merger\.post_projection_norm": "mm.post_norm",
            r"projector\.merger\.(gate|up|down)_proj": r"mm.\1",
        }

    def vision_keys(self, budget: int) -> Keys:
        keys = super().vision_keys(budget) | {"attention.layer_norm_epsilon": float(self.vision.rms_norm_eps)}
        for limit in ("image_min_pixels", "image_max_pixels"):  # its processor counts a pixel once in each frame
            keys[limit] //= self.vision.temporal_patch_size
        return keys

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        """Reorders RoPE pairs from neighbours to halves, the only order that llama.cpp's M-RoPE has."""

        def in_halves(rows: mx.array) -> mx.array:
            return rows.reshape(-1, self.head_width // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

        return with_queries_and_keys(super().decoder_tensors(tensors), in_halves)
