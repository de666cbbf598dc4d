"""Qwen3.5 and its dense successors have Qwen3-VL's tower under a decoder whose layers are mostly recurrent."""

from ...family import DebugSize, Family
from ..qwen3_vl import FAMILY as QWEN3_VL
from ..qwen3_vl import Qwen3VideoProcessor
from .gguf import Qwen35Recipe
from .network import CENTERED_NORMS, build

FAMILY = Family(
    model_types=("qwen3_5",),
    aliases={
        "qwen3.5": "Qwen/Qwen3.5-2B",
        "qwen3.5-0.8b": "Qwen/Qwen3.5-0.8B",
        "qwen3.5-2b": "Qwen/Qwen3.5-2B",
        "qwen3.5-4b": "Qwen/Qwen3.5-4B",
        "qwen3.5-9b": "Qwen/Qwen3.5-9B",
        "qwen3.5-27b": "Qwen/Qwen3.5-27B",
        "qwen3.6-27b": "Qwen/Qwen3.6-27B",
        "qwen3.8-27b": "Qwen/Qwen3.8-27B",
    },
    image_processor=QWEN3_VL.image_processor,
    video_processor={"qwen3_5": Qwen3VideoProcessor},
    network=build,
    prefixes=QWEN3_VL.prefixes,
    unused_tensors=r"(^|\.)mtp\.",  # a head for speculative decoding
    one_added_in_mlx=CENTERED_NORMS,
    float32_tensors=r"\.A_log$",  # it is exponentiated twice, and the error then compounds with each token
    mlx_vision_types={"qwen3_5_vision": "qwen3_5"},
    gguf_recipe=Qwen35Recipe,
    ollama_format="hf",
    projector_output=QWEN3_VL.projector_output,
    list_order=50,
    debug_size=DebugSize(
        vision={**QWEN3_VL.debug_size.vision, "deepstack_visual_indexes": []},
        images=QWEN3_VL.debug_size.images,
        # The default recurrent heads are a shape that Metal fuses.
        text={
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_value_heads": 16,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]},
        },
    ),
)
