"""Qwen3-VL: interleaved M-RoPE, and features from inside the tower added to the first decoder layers (DeepStack)."""

from ...family import DebugSize, Family
from ..qwen2_vl.network import prefixes
from .imaging import Qwen3Imaging
from .network import build

FAMILY = Family(
    model_types=("qwen3_vl",),
    aliases={
        "qwen3-vl": "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3-vl-2b": "Qwen/Qwen3-VL-2B-Instruct",
        "qwen3-vl-4b": "Qwen/Qwen3-VL-4B-Instruct",
        "qwen3-vl-8b": "Qwen/Qwen3-VL-8B-Instruct",
    },
    imaging=Qwen3Imaging,
    network=build,
    prefixes=prefixes(
        {"projector.merger": "merger", "projector.deepstack": "deepstack_merger_list"},
        hub_decoder="model.language_model",
        hub_tower="model.visual",
    ),
    debug_size=DebugSize(
        vision={
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 1,
            "out_hidden_size": 128,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        images={"patch_size": 16},
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}},
    ),
)
