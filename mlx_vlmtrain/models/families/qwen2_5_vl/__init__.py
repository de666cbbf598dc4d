"""Qwen2.5-VL: Qwen2-VL with windowed attention in the tower."""

from ...family import DebugSize, Family
from ..qwen2_vl import FAMILY as QWEN2_VL
from ..qwen2_vl.processing import QwenImageProcessor
from .network import build
from .processing import PixelBoxes, TimedVideoProcessor

DEBUG_TOWER = {"depth": 2, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128}

FAMILY = Family(
    model_types=("qwen2_5_vl",),
    aliases={
        "qwen2.5-vl": "Qwen/Qwen2.5-VL-3B-Instruct",
        "qwen2.5-vl-3b": "Qwen/Qwen2.5-VL-3B-Instruct",
        "qwen2.5-vl-7b": "Qwen/Qwen2.5-VL-7B-Instruct",
    },
    image_processor=lambda config, settings: QwenImageProcessor(config, settings, PixelBoxes()),
    video_processor={"qwen2_5_vl": TimedVideoProcessor},
    network=build,
    prefixes=QWEN2_VL.prefixes,
    overflows_float16=True,
    mlx_config_is_flat=True,
    mlx_vision_types={"qwen2_5_vl_vision": "qwen2_5_vl"},
    debug_size=DebugSize(
        vision={**DEBUG_TOWER, "hidden_size": 80, "window_size": 56, "fullatt_block_indexes": [1]},
        images={},
        text=QWEN2_VL.debug_size.text,
    ),
)
