"""The decoder's settings and tensors, as llama.cpp wants them. Tensors come with our names and PyTorch's axes."""

import re
from typing import Any

import mlx.core as mx
import numpy as np

from ...models.pretrained.pretrained import Pretrained
from ...models.tensors import Tensors
from .recipes import no_gguf

_OUTSIDE_LAYERS = {"decoder.embed_tokens": "token_embd", "decoder.norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_RECURRENT = {
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_z.weight": "attn_gate.weight",
    "in_proj_a.weight": "ssm_alpha.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
}


def decoder_keys(pretrained: Pretrained, architecture: str) -> dict[str, Any]:
    text = pretrained.config.text_config
    rope, width = text.rope_parameters, _head_width(text)
    if rope["rope_type"] not in ("default", "mrope", "llama3"):
        raise no_gguf(pretrained, f"its positions are scaled by {rope['rope_type']}")
    values = {
        "block_count": text.num_hidden_layers,
        "context_length": text.max_position_embeddings,
        "embedding_length": text.hidden_size,
        "feed_forward_length": text.intermediate_size,
        "attention.head_count": text.num_attention_heads,
        "attention.head_count_kv": text.num_key_value_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(text.rms_norm_eps),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(width * rope.get("partial_rotary_factor", 1)),
    }
    if "mrope_section" in rope:
        values["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture == "qwen3vl":
        values["n_deepstack_layers"] = len(pretrained.config.vision_config.deepstack_visual_indexes)
    if architecture == "qwen35":
        values |= {
            "ssm.conv_kernel": text.linear_conv_kernel_dim,
            "ssm.state_size": text.linear_key_head_dim,
            "ssm.group_count": text.linear_num_key_heads,
            "ssm.time_step_rank": text.linear_num_value_heads,
            "ssm.inner_size": text.linear_num_value_heads * text.linear_value_head_dim,
            "full_attention_interval": text.layer_types.index("full_attention") + 1,
        }
    return {f"{architecture}.{name}": value for name, value in values.items()}


def decoder_tensors(tensors: Tensors, pretrained: Pretrained, architecture: str) -> Tensors:
    text, result = pretrained.config.text_config, {}
    for name, tensor in tensors.items():
        if pretrained.family.mlx_offset(name):  # llama.cpp too stores the scale itself
            tensor = tensor.astype(mx.float32) + 1
        in_layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)
        module, _, leaf = (in_layer[2] if in_layer else name).rpartition(".")
        if in_layer is None:
            result[f"{_OUTSIDE_LAYERS[module]}.{leaf}"] = tensor
        elif module.startswith("linear_attn"):
            own = in_layer[2].removeprefix("linear_attn.")
            result[f"blk.{in_layer[1]}.{_RECURRENT[own]}"] = _recurrent(own, tensor, text)
        else:
            theirs = _IN_A_LAYER[module]
            if architecture == "llama" and theirs in ("attn_q", "attn_k"):
                tensor = _paired_for_rotation(tensor, _head_width(text))
            theirs = "post_attention_norm" if (architecture, theirs) == ("qwen35", "ffn_norm") else theirs
            result[f"blk.{in_layer[1]}.{theirs}.{leaf}"] = tensor
    if text.rope_parameters["rope_type"] == "llama3":
        result["rope_freqs.weight"] = mx.array(_llama3_slowing(text.rope_parameters, _head_width(text)), mx.float32)
    return result


def _head_width(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _paired_for_rotation(tensor: mx.array, width: int) -> mx.array:
    """llama.cpp turns a head's neighbouring values together, where transformers turns its two halves."""
    return tensor.reshape(-1, 2, width // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def _recurrent(name: str, tensor: mx.array, text: Any) -> mx.array:
    """Several value heads share a key head. transformers has them side by side, and llama.cpp a whole round apart."""
    key_heads, value_heads = text.linear_num_key_heads, text.linear_num_value_heads

    def in_rounds(rows: mx.array) -> mx.array:
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    if name == "norm.weight":
        return tensor
    if name == "out_proj.weight":
        return in_rounds(tensor.T).T
    if name in ("in_proj_qkv.weight", "conv1d.weight"):
        rows, first_value = tensor.reshape(len(tensor), -1), 2 * key_heads * text.linear_key_head_dim
        return mx.concatenate([rows[:first_value], in_rounds(rows[first_value:])])
    return in_rounds(-mx.exp(tensor.astype(mx.float32)) if name == "A_log" else tensor)


def _llama3_slowing(rope: dict[str, Any], width: int) -> np.ndarray:
    """What each frequency is divided by: nothing for short waves, `factor` for long ones, and a blend between."""
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    )
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return 1 / (kept + (1 - kept) / rope["factor"])
