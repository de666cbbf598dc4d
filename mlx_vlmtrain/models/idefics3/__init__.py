"""SmolVLM and Idefics3: square tiles, and a pixel shuffle that trades patches for width."""

from ..family import Family
from .layout import TiledLayout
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
    layout=TiledLayout,
    network=build,
    prefixes=PREFIXES,
)
