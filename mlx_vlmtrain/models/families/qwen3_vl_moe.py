"""Qwen3-VL-MoE is Qwen3-VL with a mixture of experts in place of each MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..family import Naming, PathRename
from ..gguf_recipe import LAYER, Keys, Names
from ..layers.basic import RMSNorm
from ..layers.decoder import Decoder, DecoderLayer, SelfAttention
from ..layers.experts import Experts, Router, choose_experts
from ..network import Network
from ..tensors import read_experts, write_experts
from .qwen3_vl import FAMILY as QWEN3_VL
from .qwen3_vl import Qwen3VLRecipe, with_vision

MOE_NAMES = {
    LAYER + r"mlp\.gate": r"blk.\1.ffn_gate_inp",
    LAYER + r"mlp\.experts\.(gate|up|down)_proj": r"blk.\1.ffn_\2_exps",
}
DEBUG_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}  # so none is a near tie


class SparseMoeBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        count, width = config.num_experts, config.hidden_size
        self.gate = Router(width, count)
        self.experts = Experts(
            count, config.num_experts_per_tok, width, config.moe_intermediate_size, config.hidden_act
        )

    def __call__(self, x: mx.array) -> mx.array:
        return self.experts(x, *choose_experts(self.gate(x), self.experts.active))


def build(config: Any) -> Network:
    text, layers = config.text_config, []
    for index in range(text.num_hidden_layers):
        is_dense = (
            index in (text.mlp_only_layers or ()) or (index + 1) % text.decoder_sparse_step or not text.num_experts
        )
        layers.append(
            DecoderLayer(text, SelfAttention(text, head_norm=RMSNorm), mlp=None if is_dense else SparseMoeBlock(text))
        )
    return with_vision(config, Decoder(text, layers))


def moe_keys(text: Any) -> Keys:
    return {
        "expert_count": text.num_experts,
        "expert_used_count": text.num_experts_per_tok,
        "expert_feed_forward_length": text.moe_intermediate_size,
    }


class Qwen3VLMoeRecipe(Qwen3VLRecipe):
    architecture = "qwen3vlmoe"

    def decoder_names(self) -> Names:
        return super().decoder_names() | MOE_NAMES

    def decoder_keys(self) -> Keys:
        if self.text.mlp_only_layers or self.text.decoder_sparse_step != 1 or not self.text.num_experts:
            raise self.refusal("llama.cpp needs experts in every layer, and some of its layers have none")
        return super().decoder_keys() | moe_keys(self.text)


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    """Restores the published name of a key that transformers renames as it saves, since mlx-vlm knows no other."""
    text = config["text_config"]
    if "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")


FAMILY = replace(
    QWEN3_VL,
    model_types=("qwen3_vl_moe",),
    aliases={"qwen3-vl-30b-a3b": "Qwen/Qwen3-VL-30B-A3B-Instruct"},
    video_processor={"qwen3_vl_moe": QWEN3_VL.video_processor["qwen3_vl"]},
    network=build,
    renames=(PathRename(".mlp.experts", ".mlp.switch_mlp", namings=("mlx",)),),
    from_files=read_experts,
    to_files=partial(write_experts, published_transposed=True),
    for_export=_for_export,
    mlx_vision_types={"qwen3_vl_moe_vision": "qwen3_vl_moe"},
    gguf_recipe=Qwen3VLMoeRecipe,
    list_order=40,
    debug_size=QWEN3_VL.debug_size._replace(text={**QWEN3_VL.debug_size.text, **DEBUG_EXPERTS}),
)
