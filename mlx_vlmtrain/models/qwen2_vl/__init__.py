"""Qwen2-VL: a native-resolution tower and M-RoPE."""

from ..family import Family
from .layout import QwenLayout
from .network import build, prefixes

FAMILY = Family(
    model_types=("qwen2_vl",),
    aliases={
        "qwen2-vl": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-2b": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-7b": "Qwen/Qwen2-VL-7B-Instruct",
    },
    layout=QwenLayout,
    network=build,
    prefixes=prefixes({"projector": "merger"}, hub_decoder="model", hub_tower="visual"),
)
