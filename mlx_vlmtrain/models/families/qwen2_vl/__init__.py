"""Qwen2-VL takes images at their own resolution, and gives tokens positions in time, height and width (M-RoPE)."""

from ...family import DebugSize, Family, WeightPrefix
from .gguf import Qwen2VLRecipe
from .network import build
from .processing import Qwen2VideoProcessor, QwenImageProcessor, TokenBoxes

FAMILY = Family(
    model_types=("qwen2_vl",),
    aliases={
        "qwen2-vl": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-2b": "Qwen/Qwen2-VL-2B-Instruct",
        "qwen2-vl-7b": "Qwen/Qwen2-VL-7B-Instruct",
    },
    image_processor=lambda config, settings: QwenImageProcessor(config, settings, TokenBoxes()),
    video_processor={"qwen2_vl": Qwen2VideoProcessor},
    network=build,
    prefixes=(
        WeightPrefix("decoder", "model", "model.language_model", "language_model.model"),
        WeightPrefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", "visual", "model.visual", "vision_tower"),
        WeightPrefix("projector", "visual.merger", "model.visual.merger", "vision_tower.merger"),
    ),
    mlx_config_is_flat=True,
    mlx_vision_types={"qwen2_vl_vision": "qwen2_vl"},
    gguf_recipe=Qwen2VLRecipe,
    projector_output="mlp.2",
    list_order=10,
    debug_size=DebugSize(
        vision={"depth": 2, "embed_dim": 80, "num_heads": 1, "mlp_ratio": 1, "hidden_size": 128},
        images={},
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}},
    ),
)
