"""Idefics2: crops of any shape, each resampled to a fixed number of tokens."""

from ...family import DebugSize, Family
from ..idefics3 import FAMILY as IDEFICS3
from .network import build
from .processing import ResampledImageProcessor

FAMILY = Family(
    model_types=("idefics2",),
    aliases={"idefics2": "HuggingFaceM4/idefics2-8b"},
    image_processor=ResampledImageProcessor,
    network=build,
    prefixes=IDEFICS3.prefixes,
    mlx_ties_head=False,
    mlx_vision_types={"idefics2_vision": "idefics2"},
    debug_size=DebugSize(
        vision=IDEFICS3.debug_size.vision,
        images={"size": {"shortest_edge": 28, "longest_edge": 70}},
        other={
            "perceiver_config": {
                "hidden_size": 128,
                "resampler_n_latents": 12,
                "resampler_depth": 1,
                "resampler_n_heads": 2,
                "num_key_value_heads": 1,
            }
        },
    ),
)
