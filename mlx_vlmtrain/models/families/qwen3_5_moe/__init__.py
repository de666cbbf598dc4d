"""Qwen3.5 and later with a mixture of experts, beside which one shared expert sees every token."""

from dataclasses import replace
from functools import partial

from ...expert_files import read_experts, write_experts
from ..qwen3_5 import FAMILY as DENSE
from ..qwen3_5.network import build
from ..qwen3_vl_moe import DEBUG_EXPERTS
from ..qwen3_vl_moe import FAMILY as QWEN3_VL_MOE
from .network import SharedMixture

FAMILY = replace(
    DENSE,
    model_types=("qwen3_5_moe",),
    aliases={"qwen3.5-35b-a3b": "Qwen/Qwen3.5-35B-A3B", "qwen3.6-35b-a3b": "Qwen/Qwen3.6-35B-A3B"},
    video_processor={"qwen3_5_moe": DENSE.video_processor["qwen3_5"]},
    network=partial(build, mlp=SharedMixture),
    spellings=QWEN3_VL_MOE.spellings,
    from_files=read_experts,
    to_files=write_experts,
    mlx_vision_types={"qwen3_5_moe_vision": "qwen3_5_moe"},
    debug_size=DENSE.debug_size._replace(
        text={**DENSE.debug_size.text, **DEBUG_EXPERTS, "shared_expert_intermediate_size": 64}
    ),
)
