"""Qwen3.5-MoE and its successors have a mixture of experts, beside which one shared expert sees every token."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from ..gguf_recipe import LAYER, Keys, Names
from ..layers.basic import GatedMLP
from ..layers.experts import Router
from ..tensors import read_experts, write_experts
from .qwen3_5 import FAMILY as QWEN3_5
from .qwen3_5.gguf import Qwen35Recipe
from .qwen3_5.network import build
from .qwen3_vl_moe import DEBUG_EXPERTS, MOE_NAMES, SparseMoeBlock, moe_keys
from .qwen3_vl_moe import FAMILY as QWEN3_VL_MOE


class SharedExpertMoeBlock(SparseMoeBlock):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.shared_expert = GatedMLP(width, config.shared_expert_intermediate_size, width, config.hidden_act)
        self.shared_expert_gate = Router(width, 1)

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) + mx.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class Qwen35MoeRecipe(Qwen35Recipe):
    architecture = "qwen35moe"

    @property
    def mlp_width(self) -> int:
        return self.text.shared_expert_intermediate_size

    def decoder_names(self) -> Names:
        shared = {
            LAYER + r"mlp\.shared_expert\.(gate|up|down)_proj": r"blk.\1.ffn_\2_shexp",
            LAYER + r"mlp\.shared_expert_gate": r"blk.\1.ffn_gate_inp_shexp",
        }
        return super().decoder_names() | MOE_NAMES | shared

    def decoder_keys(self) -> Keys:
        return super().decoder_keys() | moe_keys(self.text) | {"expert_shared_feed_forward_length": self.mlp_width}


FAMILY = replace(
    QWEN3_5,
    model_types=("qwen3_5_moe",),
    aliases={"qwen3.5-35b-a3b": "Qwen/Qwen3.5-35B-A3B", "qwen3.6-35b-a3b": "Qwen/Qwen3.6-35B-A3B"},
    video_processor={"qwen3_5_moe": QWEN3_5.video_processor["qwen3_5"]},
    network=partial(build, mlp=SharedExpertMoeBlock),
    renames=QWEN3_VL_MOE.renames,
    from_files=read_experts,
    to_files=write_experts,
    mlx_vision_types={"qwen3_5_moe_vision": "qwen3_5_moe"},
    gguf_recipe=Qwen35MoeRecipe,
    list_order=60,
    debug_size=QWEN3_5.debug_size._replace(
        text={**QWEN3_5.debug_size.text, **DEBUG_EXPERTS, "shared_expert_intermediate_size": 64}
    ),
)
