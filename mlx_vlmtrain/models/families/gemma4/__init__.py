"""Gemma 4 comes as the E models, whose later layers share keys and values, as a dense model and as a mixture."""

import re
from typing import Any

from ...family import DebugSize, Family, Naming, PathRename, WeightPrefix
from ...network import Tensors
from ...tensors import read_experts, write_experts
from .gguf import Gemma4Recipe
from .network import build
from .processing import Gemma4ImageProcessor, Gemma4VideoProcessor

_KEYS_AND_VALUES = re.compile(r"decoder\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.")
_CLIPPED = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]


def _from_files(tensors: Tensors, config: Any) -> Tensors:
    """Drops the unread key and value projections of layers that share another's, and converts the experts."""
    text = config.text_config
    first_sharing = text.num_hidden_layers - text.num_kv_shared_layers
    matches = {name: _KEYS_AND_VALUES.match(name) for name in tensors}
    used = {name: tensors[name] for name, match in matches.items() if not match or int(match[1]) < first_sharing}
    return read_experts(used, config)


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    config["audio_config"] = None  # its tower is not loaded, and so not written


FAMILY = Family(
    model_types=("gemma4",),
    aliases={
        "gemma4": "google/gemma-4-E2B-it",
        "gemma4-e2b": "google/gemma-4-E2B-it",
        "gemma4-e4b": "google/gemma-4-E4B-it",
        "gemma4-26b-a4b": "google/gemma-4-26B-A4B-it",
        "gemma4-31b": "google/gemma-4-31B-it",
    },
    image_processor=Gemma4ImageProcessor,
    video_processor={"gemma4": Gemma4VideoProcessor},
    network=build,
    prefixes=(
        WeightPrefix("decoder", "model.language_model", "model.language_model", "language_model.model"),
        WeightPrefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", "model.vision_tower", "model.vision_tower", "vision_tower"),
        WeightPrefix("projector", "model.embed_vision", "model.embed_vision", "embed_vision"),
    ),
    renames=(
        PathRename(".experts", ".experts.switch_glu", namings=("mlx",)),
        # An adapter calls what it wraps `linear`, so ours must not.
        *(PathRename(f".{name}.product", f".{name}.linear", under="tower") for name in _CLIPPED),
    ),
    decoders=(),
    has_windows=True,
    overflows_float16=True,
    unused_tensors=r"(^|\.)(audio_tower|embed_audio)\.",
    from_files=_from_files,
    to_files=write_experts,
    for_export=_for_export,
    gguf_recipe=Gemma4Recipe,
    projector_output="embedding_projection",
    list_order=80,
    debug_size=DebugSize(
        vision={
            **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "position_embedding_size": 64},
            **{"num_attention_heads": 1, "num_key_value_heads": 1, "patch_size": 4, "pooling_kernel_size": 2},
        },
        images={"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 2},
        text={
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            **{"num_kv_shared_layers": 2, "sliding_window": 80, "use_bidirectional_attention": "vision"},
            **{"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 128, "final_logit_softcapping": 30.0},
        },
        fixed_weights={"q_norm.weight": 0.125},  # nothing else scales the scores down, and sharp ones magnify rounding
    ),
)
