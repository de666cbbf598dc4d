"""This module describes Qwen3.5 to llama.cpp."""

import re

import mlx.core as mx

from ...gguf_recipe import LAYER, Keys, Names, plus_one
from ...network import Tensors
from ..qwen3_vl import Qwen3VLRecipe
from .network import CENTERED_NORMS

_RECURRENT = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "conv1d": "ssm_conv1d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
}


class Qwen35Recipe(Qwen3VLRecipe):
    architecture = "qwen35"
    float32_matrices = (*Qwen3VLRecipe.float32_matrices, "conv1d")

    def decoder_names(self) -> Names:
        return super().decoder_names() | {
            LAYER + "post_attention_layernorm": r"blk.\1.post_attention_norm",
            **{rf"{LAYER}linear_attn\.{ours}": rf"blk.\1.{theirs}" for ours, theirs in _RECURRENT.items()},
        }

    def decoder_keys(self) -> Keys:
        text = self.text
        return super().decoder_keys() | {
            "ssm.conv_kernel": text.linear_conv_kernel_dim,
            "ssm.state_size": text.linear_key_head_dim,
            "ssm.group_count": text.linear_num_key_heads,
            "ssm.time_step_rank": text.linear_num_value_heads,
            "ssm.inner_size": text.linear_num_value_heads * text.linear_value_head_dim,
            "full_attention_interval": text.layer_types.index("full_attention") + 1,
        }

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        recurrent = {
            name: self._recurrent(name.partition(".linear_attn.")[2], tensor)
            for name, tensor in tensors.items()
            if ".linear_attn." in name
        }
        norms = {name: plus_one(tensor) for name, tensor in tensors.items() if re.search(CENTERED_NORMS, name)}
        return super().decoder_tensors(tensors | recurrent | norms)

    def _recurrent(self, name: str, tensor: mx.array) -> mx.array:
        """Reorders the value heads in one tensor of a recurrent layer.

        Several value heads share a key head. transformers has those side by side, and llama.cpp cycles through the key
        heads.
        """
        key_heads, value_heads = self.text.linear_num_key_heads, self.text.linear_num_value_heads

        def in_rounds(rows: mx.array) -> mx.array:
            return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

        if name == "norm.weight":
            return tensor
        if name == "out_proj.weight":
            return in_rounds(tensor.T).T
        if name in ("in_proj_qkv.weight", "conv1d.weight"):
            rows, first_value = tensor.reshape(len(tensor), -1), 2 * key_heads * self.text.linear_key_head_dim
            return mx.concatenate([rows[:first_value], in_rounds(rows[first_value:])])
        return in_rounds(-mx.exp(tensor.astype(mx.float32)) if name == "A_log" else tensor)
