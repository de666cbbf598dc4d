"""This module translates an adapter's settings and tensor names from and to PEFT's."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from ..errors import InputError
from ..models.tensors import Tensors
from .tuning import Tuning

PREFIX = "base_model.model."
_SUFFIXES = {".lora_a": ".lora_A.weight", ".lora_b": ".lora_B.weight", ".m": ".lora_magnitude_vector"}
# Each of these settings changes what the tensors mean.
_UNSUPPORTED = (
    *("rank_pattern", "alpha_pattern", "layer_replication", "lora_bias", "alora_invocation_tokens"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "target_parameters"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kin also rewrite the base weights


def read_settings(config: dict[str, Any], file: Path) -> Tuning:
    """Returns the tuning that PEFT's config describes, with no paths yet, since the tensors give those."""
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.append(f"init_lora_weights {config['init_lora_weights']}")
    if config["peft_type"] != "LORA" or unsupported:
        raise InputError(
            f"{file} uses {', '.join(unsupported) or config['peft_type']}, which is not supported. "
            "Merge it into its base with PEFT, and give the merged model to --model."
        )
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
        raise InputError(f"{file} has r {rank} and lora_alpha {alpha}. Restore the file that PEFT wrote.")
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    kind = "dora" if config.get("use_dora") else "lora"
    return Tuning(kind, rank, scale, config.get("lora_dropout") or 0.0, adapted=(), whole=())


def trained_tensors(config: dict[str, Any], stored: Tensors) -> Tensors:
    """Renames PEFT's tensors, and drops the untrained head and embedding that it saves with a head's adapter."""
    tensors = dict(from_peft(name, tensor) for name, tensor in stored.items())
    if not any(name.endswith("lm_head.lora_a") for name in tensors):
        return tensors
    trained = tuple(f"{module}.weight" for module in config.get("modules_to_save") or ())
    copies = ("lm_head.weight", "embed_tokens.weight")
    return {name: tensor for name, tensor in tensors.items() if name.endswith(trained) or not name.endswith(copies)}


def from_peft(name: str, tensor: mx.array) -> tuple[str, mx.array]:
    name = name.removeprefix(PREFIX).replace(".base_layer.", ".")
    for ours, theirs in _SUFFIXES.items():
        for suffix in (theirs, f"{theirs}.weight"):
            if name.endswith(suffix):
                return name.removesuffix(suffix) + ours, tensor.T
    return name, tensor


def to_peft(name: str, tensor: mx.array) -> tuple[str, mx.array]:
    """Returns PEFT's name and layout for a tensor, whose `name` is already in transformers' naming."""
    for ours, theirs in _SUFFIXES.items():
        if name.endswith(ours):
            return PREFIX + name.removesuffix(ours) + theirs, tensor.T
    return PREFIX + name, tensor
