"""Gemma 3: one square crop through SigLIP, under a decoder whose layers mostly see a window."""

from typing import Any

from ...family import DebugSize, Family, Naming
from ..llava import FAMILY as LLAVA
from .network import build
from .processing import SquashedImageProcessor

DEBUG_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    """mlx-vlm has names and places of its own for these."""
    if naming == "mlx":
        text = config["text_config"]
        text["mm_tokens_per_image"] = config["mm_tokens_per_image"]
        full, sliding = (text["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
        text["rope_global_base_freq"], text["rope_local_base_freq"] = full["rope_theta"], sliding["rope_theta"]
        text["rope_scaling"] = None if full["rope_type"] == "default" else dict(full)
        text["sliding_window_pattern"] = [*text["layer_types"], "full_attention"].index("full_attention") + 1


FAMILY = Family(
    model_types=("gemma3",),
    aliases={
        "gemma3": "google/gemma-3-4b-it",
        "gemma3-4b": "google/gemma-3-4b-it",
        "gemma3-12b": "google/gemma-3-12b-it",
        "gemma3-27b": "google/gemma-3-27b-it",
    },
    image_processor=SquashedImageProcessor,
    network=build,
    prefixes=LLAVA.prefixes,
    decoders=(),
    has_windows=True,
    overflows_float16=True,
    mlx_ties_head=False,
    for_export=_for_export,
    debug_size=DebugSize(
        vision={**LLAVA.debug_size.vision, "vision_use_head": False},
        images={"size": {"height": 56, "width": 56}},
        text=DEBUG_WINDOWS,
        other={"mm_tokens_per_image": 16},
    ),
)
