"""Mistral Small 3.1 and later, and Ministral 3: Pixtral's tower at any size, under a Llama-style decoder."""

from typing import Any

from ...family import DebugSize, Family, Naming, Prefix, Spelling
from ..llava import FAMILY as LLAVA
from .network import build
from .processing import LinedImageProcessor

_MINISTRAL = "mistralai/Ministral-3-{}-Instruct-2512-BF16"  # without the suffix, the weights are FP8


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    if naming == "mlx":
        vision = config["vision_config"]
        vision["rope_theta"] = vision["rope_parameters"]["rope_theta"]


FAMILY = Family(
    model_types=("mistral3",),
    aliases={
        "ministral3": _MINISTRAL.format("3B"),
        "ministral3-3b": _MINISTRAL.format("3B"),
        "ministral3-8b": _MINISTRAL.format("8B"),
        "ministral3-14b": _MINISTRAL.format("14B"),
        "mistral-small-3.1": "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    },
    image_processor=LinedImageProcessor,
    network=build,
    prefixes=(
        *(prefix for prefix in LLAVA.prefixes if prefix.ours != "tower"),
        Prefix("tower", "vision_tower", "model.vision_tower", "vision_tower.vision_model"),
    ),
    decoders=("mistral", "ministral3"),
    spellings=(Spelling("mlp", "feed_forward", under="tower"),),
    for_export=_for_export,
    debug_size=DebugSize(
        vision=LLAVA.debug_size.vision,
        images={"size": {"longest_edge": 112}, "patch_size": 14},
        text={
            "model_type": "ministral3",
            "max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 4.0,
                "original_max_position_embeddings": 16,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
)
