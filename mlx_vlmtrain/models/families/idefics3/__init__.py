"""SmolVLM and Idefics3: square tiles, and a pixel shuffle that trades patches for width."""

from ...family import DebugSize, Family
from .imaging import TiledImaging
from .network import PREFIXES, build

FAMILY = Family(
    model_types=("idefics3", "smolvlm"),
    aliases={
        "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "smolvlm-500m": "HuggingFaceTB/SmolVLM-500M-Instruct",
        "smolvlm-2b": "HuggingFaceTB/SmolVLM-Instruct",
        "idefics3": "HuggingFaceM4/Idefics3-8B-Llama3",
    },
    imaging=TiledImaging,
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
        images={"max_image_size": {"longest_edge": 56}, "size": {"longest_edge": 112}},
    ),
)
