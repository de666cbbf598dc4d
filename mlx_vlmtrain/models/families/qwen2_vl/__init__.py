"""Qwen2-VL: a native-resolution tower and M-RoPE."""

from ...family import DebugSize, Family, Prefix
from .network import build
from .processing import PairVideoProcessor, QwenImageProcessor, TokenBoxes

FAMILY = Family(
    model_types=("qwen2_vl",),
    aliases={
        "qwen2-vl": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-2b": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-7b": "Qwen/Qwen2-VL-7B-Instruct",
    },
    image_processor=lambda config, settings: QwenImageProcessor(config, settings, TokenBoxes()),
    video_processor={"qwen2_vl": PairVideoProcessor},
    network=build,
    prefixes=(
        Prefix("decoder", "model", "model.language_model", "language_model.model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", "visual", "model.visual", "vision_tower"),
        Prefix("projector", "visual.merger", "model.visual.merger", "vision_tower.merger"),
    ),
    mlx_config_is_flat=True,
    mlx_vision_types={"qwen2_vl_vision": "qwen2_vl"},
    debug_size=DebugSize(
        vision={"depth": 2, "embed_dim": 80, "num_heads": 1, "mlp_ratio": 1, "hidden_size": 128},
        images={},
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}},
    ),
)
