"""How PEFT names and lays out an adapter."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from ..errors import InputError

PREFIX = "base_model.model."
_SUFFIXES = {".lora_a": ".lora_A.weight", ".lora_b": ".lora_B.weight", ".m": ".lora_magnitude_vector"}
# Each changes what the tensors mean.
_UNSUPPORTED = ("rank_pattern", "alpha_pattern", "layer_replication", "lora_bias", "alora_invocation_tokens")


def read_settings(config: dict[str, Any], file: Path) -> tuple[str, int, float, float]:
    """Kind, rank, scale and dropout."""
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "loftq", "corda")):
        unsupported.append("init_lora_weights")  # these also rewrite the base weights
    if config["peft_type"] != "LORA" or unsupported:
        raise InputError(
            f"{file} uses {', '.join(unsupported) or config['peft_type']}, which is not supported. "
            "Merge it into its base with PEFT, and give the merged model to --model."
        )
    rank = config["r"]
    scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    return "dora" if config.get("use_dora") else "lora", rank, scale, config.get("lora_dropout") or 0.0


def from_peft(name: str, tensor: mx.array) -> tuple[str, mx.array]:
    name = name.removeprefix(PREFIX).replace(".base_layer.", ".")
    for ours, theirs in _SUFFIXES.items():
        for suffix in (theirs, f"{theirs}.weight"):
            if name.endswith(suffix):
                return name.removesuffix(suffix) + ours, tensor.T
    return name, tensor


def to_peft(name: str, tensor: mx.array) -> tuple[str, mx.array]:
    """`name` is in transformers' naming."""
    for ours, theirs in _SUFFIXES.items():
        if name.endswith(ours):
            return PREFIX + name.removesuffix(ours) + theirs, tensor.T
    return PREFIX + name, tensor
