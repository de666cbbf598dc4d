"""LLaVA 1.5: one square crop through CLIP, and a two-layer projector."""

from ...family import DebugSize, Family, Prefix
from .network import build
from .processing import SquareImageProcessor

_TOWER = "vision_tower.vision_model"

FAMILY = Family(
    model_types=("llava",),
    aliases={
        "llava": "llava-hf/llava-1.5-7b-hf",
        "llava-1.5": "llava-hf/llava-1.5-7b-hf",
        "llava-1.5-7b": "llava-hf/llava-1.5-7b-hf",
        "llava-1.5-13b": "llava-hf/llava-1.5-13b-hf",
    },
    image_processor=SquareImageProcessor,
    network=build,
    prefixes=(
        Prefix("decoder", "language_model.model", "model.language_model", "language_model.model"),
        Prefix("lm_head", "language_model.lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", _TOWER, "model.vision_tower", _TOWER, also=("vision_tower", f"model.{_TOWER}")),
        Prefix("projector", "multi_modal_projector", "model.multi_modal_projector", "multi_modal_projector"),
    ),
    debug_size=DebugSize(
        vision={
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 1,
            "num_hidden_layers": 2,
            "patch_size": 14,
            "image_size": 56,
        },
        images={"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}},
    ),
)
