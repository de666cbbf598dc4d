"""Idefics2: crops of any shape, each resampled to a fixed number of tokens."""

from ...family import DebugSize, Family
from ..idefics3.network import PREFIXES
from .imaging import ResampledImaging
from .network import build

FAMILY = Family(
    model_types=("idefics2",),
    aliases={"idefics2": "HuggingFaceM4/idefics2-8b"},
    imaging=ResampledImaging,
    network=build,
    prefixes=PREFIXES,
    mlx_ties_head=False,
    debug_size=DebugSize(
        vision={
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 1,
            "num_hidden_layers": 2,
            "patch_size": 14,
            "image_size": 56,
        },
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
