"""Qwen3-VL with a mixture of experts in place of each MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...expert_files import read_experts, write_experts
from ...family import Naming, Spelling
from ..qwen3_vl import FAMILY as DENSE
from .network import build

DEBUG_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}  # so none is a near tie


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    """transformers renames this key as it saves a config, and mlx-vlm knows the published name alone."""
    text = config["text_config"]
    if "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")


FAMILY = replace(
    DENSE,
    model_types=("qwen3_vl_moe",),
    aliases={"qwen3-vl-30b-a3b": "Qwen/Qwen3-VL-30B-A3B-Instruct"},
    video_processor={"qwen3_vl_moe": DENSE.video_processor["qwen3_vl"]},
    network=build,
    spellings=(Spelling(".mlp.experts", ".mlp.switch_mlp", namings=("mlx",)),),
    from_files=read_experts,
    to_files=partial(write_experts, published_transposed=True),
    for_export=_for_export,
    mlx_vision_types={"qwen3_vl_moe_vision": "qwen3_vl_moe"},
    debug_size=DENSE.debug_size._replace(text={**DENSE.debug_size.text, **DEBUG_EXPERTS}),
)
