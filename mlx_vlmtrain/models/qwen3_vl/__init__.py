"""Qwen3-VL: interleaved M-RoPE, and features from inside the tower added to the first decoder layers (DeepStack)."""

from ..family import Family
from ..qwen2_vl.layout import QwenLayout
from ..qwen2_vl.network import prefixes
from .network import build

FAMILY = Family(
    model_types=("qwen3_vl",),
    aliases={
        "qwen3-vl": "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3-vl-2b": "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3-vl-4b": "Qwen/Qwen3-VL-4B-Instruct",
        "qwen3-vl-8b": "Qwen/Qwen3-VL-8B-Instruct",
    },
    layout=QwenLayout,
    network=build,
    prefixes=prefixes(
        {"projector.merger": "merger", "projector.deepstack": "deepstack_merger_list"},
        hub_decoder="model.language_model",
        hub_tower="model.visual",
    ),
)
