"""SmolVLM, Idefics3 and granite-docling take square tiles, and a pixel shuffle joins their patches into tokens."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...family import DebugSize, Family, WeightPrefix
from ...layers.basic import Linear
from ...layers.vision import SiglipTower
from ...network import Network
from ..llava import FAMILY as LLAVA
from ..llava import build_decoder
from .gguf import Idefics3Recipe
from .processing import Idefics3ImageProcessor, SmolVLMVideoProcessor


class PixelShuffle(nn.Module):
    """Joins each square of patches into one token."""

    def __init__(self, width: int, factor: int, outputs: int) -> None:
        super().__init__()
        self.factor = factor
        self.modality_projection = {"proj": Linear(width * factor**2, outputs)}

    def __call__(self, x: mx.array) -> mx.array:
        """Maps (crops, patches, width) to (crops, patches / factor², outputs)."""
        side = math.isqrt(x.shape[1]) // self.factor
        squares = x.reshape(len(x), side, self.factor, side, -1).swapaxes(2, 3)
        return self.modality_projection["proj"](squares.reshape(len(x), side * side, -1))


def build(config: Any) -> Network:
    projector = PixelShuffle(config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size)
    return Network(SiglipTower(config.vision_config), projector, build_decoder(config.text_config))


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
    image_processor=Idefics3ImageProcessor,
    video_processor={"smolvlm": SmolVLMVideoProcessor},
    network=build,
    prefixes=(
        WeightPrefix("decoder", "model.text_model", "model.text_model", "language_model"),
        WeightPrefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", "model.vision_model", "model.vision_model", "vision_model"),
        WeightPrefix("projector", "model.connector", "model.connector", "connector"),
    ),
    mlx_ties_head=False,
    mlx_vision_types={"idefics3_vision": "idefics3"},
    gguf_recipe=Idefics3Recipe,
    ollama_format="gguf",
    projector_output="modality_projection.proj",
    list_order=110,
    debug_size=DebugSize(
        vision=LLAVA.debug_size.vision,
        images={"max_image_size": {"longest_edge": 56}, "size": {"longest_edge": 112}},
    ),
)
