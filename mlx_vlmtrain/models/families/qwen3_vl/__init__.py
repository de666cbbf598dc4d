"""Qwen3-VL: interleaved M-RoPE, and features from inside the tower added to the first decoder layers (DeepStack)."""

from ....data.boxes import BoxStyle
from ...family import DebugSize, Family, Prefix
from ..qwen2_5_vl import DEBUG_TOWER
from ..qwen2_vl.processing import QwenImageProcessor
from .network import build
from .processing import StampedVideoProcessor

_TAPS = "deepstack_merger_list"

FAMILY = Family(
    model_types=("qwen3_vl",),
    aliases={
        "qwen3-vl": "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3-vl-2b": "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3-vl-4b": "Qwen/Qwen3-VL-4B-Instruct",
        "qwen3-vl-8b": "Qwen/Qwen3-VL-8B-Instruct",
    },
    image_processor=lambda config, settings: QwenImageProcessor(config, settings, BoxStyle()),  # JSON, from 0 to 1000
    video_processor={"qwen3_vl": StampedVideoProcessor},
    network=build,
    prefixes=(
        Prefix("decoder", "model.language_model", "model.language_model", "language_model.model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", "model.visual", "model.visual", "vision_tower"),
        Prefix("projector.merger", "model.visual.merger", "model.visual.merger", "vision_tower.merger"),
        Prefix("projector.deepstack", f"model.visual.{_TAPS}", f"model.visual.{_TAPS}", f"vision_tower.{_TAPS}"),
    ),
    mlx_vision_types={"qwen3_vl_vision": "qwen3_vl"},
    debug_size=DebugSize(
        vision={**DEBUG_TOWER, "hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        images={"patch_size": 16},
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}},
    ),
)
