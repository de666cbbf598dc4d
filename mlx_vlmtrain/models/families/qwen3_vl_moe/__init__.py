"""Qwen3-VL with a mixture of experts in place of each MLP."""

from dataclasses import replace

from ...expert_files import fused_experts, read_experts
from ...family import Spelling
from ..qwen3_vl import FAMILY as DENSE
from .network import build

DEBUG_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}  # so none is a near tie

FAMILY = replace(
    DENSE,
    model_types=("qwen3_vl_moe",),
    aliases={"qwen3-vl-30b-a3b": "Qwen/Qwen3-VL-30B-A3B-Instruct"},
    network=build,
    spellings=(Spelling(".mlp.experts", ".mlp.switch_mlp", namings=("mlx",)),),
    from_files=read_experts,
    to_files=lambda tensors, naming: tensors if naming == "mlx" else fused_experts(tensors, transposed=naming == "hub"),
    mlx_vision_types={"qwen3_vl_moe_vision": "qwen3_vl_moe"},
    debug_size=DENSE.debug_size._replace(text={**DENSE.debug_size.text, **DEBUG_EXPERTS}),
)
