"""SmolVLM, Idefics3 and granite-docling: square tiles, and a pixel shuffle that trades patches for width."""

from ...family import DebugSize, Family, Prefix
from ..llava import FAMILY as LLAVA
from .network import build
from .processing import NarratedVideoProcessor, TiledImageProcessor

FAMILY = Family(
    model_types=("idefics3", "smolvlm"),
    aliases={
        "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "smolvlm-500m": "HuggingFaceTB/SmolVLM-500M-Instruct",
        "smolvlm-2b": "HuggingFaceTB/SmolVLM-Instruct",
        "smolvlm2": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "smolvlm2-256m": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "granite-docling": "ibm-granite/granite-docling-258M",
        "idefics3": "HuggingFaceM4/Idefics3-8B-Llama3",
    },
    image_processor=TiledImageProcessor,
    video_processor={"smolvlm": NarratedVideoProcessor},
    network=build,
    prefixes=(
        Prefix("decoder", "model.text_model", "model.text_model", "language_model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", "model.vision_model", "model.vision_model", "vision_model"),
        Prefix("projector", "model.connector", "model.connector", "connector"),
    ),
    mlx_ties_head=False,
    mlx_vision_types={"idefics3_vision": "idefics3"},
    debug_size=DebugSize(
        vision=LLAVA.debug_size.vision,
        images={"max_image_size": {"longest_edge": 56}, "size": {"longest_edge": 112}},
    ),
)
