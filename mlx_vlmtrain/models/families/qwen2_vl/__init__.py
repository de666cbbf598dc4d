"""Qwen2-VL: a native-resolution tower and M-RoPE."""

from ...family import DebugSize, Family
from .imaging import QwenImaging
from .network import build, prefixes

FAMILY = Family(
    model_types=("qwen2_vl",),
    aliases={
        "qwen2-vl": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-2b": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-7b": "Qwen/Qwen2-VL-7B-Instruct",
    },
    imaging=QwenImaging,
    network=build,
    prefixes=prefixes({"projector": "merger"}, hub_decoder="model", hub_tower="visual"),
    mlx_config_is_flat=True,
    debug_size=DebugSize(
        vision={"depth": 2, "embed_dim": 80, "num_heads": 1, "mlp_ratio": 1, "hidden_size": 128},
        images={},
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}},
    ),
)
