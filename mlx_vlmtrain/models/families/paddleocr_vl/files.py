"""This module converts between the tower's three attention projections and the one `qkv` layer that mlx-vlm has.

The joined tensors go under our name for the first of the three.
"""

import re
from typing import Any

import mlx.core as mx

from ....errors import InputError
from ...network import Tensors
from ...tensors import EARLY_ADAPTER_NAMES

PARTS = ("q_proj", "k_proj", "v_proj")
_PROJECTION = re.compile(r"(tower\..*)\.([qkv]_proj)\.(.*)")


def join_for_mlx(tensors: Tensors) -> Tensors:
    """Joins the three projections. Their adapters become one of three times the rank, with zeros where one lacks."""
    result, layers = _by_layer(tensors)
    for layer, parts in layers.items():
        for leaf, some in {leaf: tensor for part in parts for leaf, tensor in part.items()}.items():
            if leaf not in ("lora_a", "lora_b") and not all(leaf in part for part in parts):
                raise InputError(
                    f"The adapter trains only some of {', '.join(PARTS)} in {layer} whole, and our files hold the "
                    "three as one. Merge it into its base with PEFT, and give the merged model to --model."
                )
            pieces = [part.get(leaf, mx.zeros_like(some)) for part in parts]
            joined = _diagonal(pieces) if leaf == "lora_b" else mx.concatenate(pieces, axis=int(leaf == "lora_a"))
            result[f"{layer}.{PARTS[0]}.{leaf}"] = joined
    return result


def split_joined(tensors: Tensors, config: Any) -> Tensors:
    """Splits any joined `qkv` tensors, of weights or of an adapter, into the three projections."""
    result, layers = _by_layer(tensors)
    outputs = 3 * config.vision_config.hidden_size
    for layer, parts in layers.items():
        is_joined = any(x.shape[-1 if leaf == "lora_b" else 0] == outputs for leaf, x in parts[0].items())
        for name, part in zip(PARTS, _split(parts[0]) if is_joined else parts):
            result |= {f"{layer}.{name}.{leaf}": tensor for leaf, tensor in part.items()}
    return result


def _by_layer(tensors: Tensors) -> tuple[Tensors, dict[str, list[Tensors]]]:
    """Returns the tensors that are no such projection, and those of each layer's three projections."""
    others: Tensors = {}
    layers: dict[str, list[Tensors]] = {}
    for name, tensor in tensors.items():
        if match := _PROJECTION.fullmatch(name):
            layer, part, leaf = match.groups()
            layers.setdefault(layer, [{}, {}, {}])[PARTS.index(part)][EARLY_ADAPTER_NAMES.get(leaf, leaf)] = tensor
        else:
            others[name] = tensor
    return others, layers


def _split(joined: Tensors) -> list[Tensors]:
    by_outputs = {leaf: _thirds(x, -1 if leaf == "lora_b" else 0) for leaf, x in joined.items() if leaf != "lora_a"}
    parts = [{leaf: pieces[index] for leaf, pieces in by_outputs.items()} for index in range(3)]
    if "lora_a" not in joined:
        return parts
    a, b = joined["lora_a"], joined.get("lora_b")
    if b is not None and len(b) % 3 == 0:
        blocks = [_thirds(part["lora_b"], 0)[index] for index, part in enumerate(parts)]
        if mx.array_equal(_diagonal(blocks), b, equal_nan=True):  # as `join_for_mlx` wrote it
            return [
                part | {"lora_a": own_a, "lora_b": own_b} if own_a.any() else {}
                for part, own_a, own_b in zip(parts, _thirds(a, 1), blocks)
            ]
    return [part | {"lora_a": a} for part in parts]  # mlx-vlm trained it, with one A for all three


def _thirds(tensor: mx.array, axis: int) -> list[mx.array]:
    size = tensor.shape[axis] // 3
    return [mx.contiguous(piece) for piece in mx.split(tensor, [size, 2 * size], axis=axis)]


def _diagonal(blocks: list[mx.array]) -> mx.array:
    width = blocks[0].shape[1]
    return mx.concatenate([mx.pad(x, [(0, 0), (i * width, (2 - i) * width)]) for i, x in enumerate(blocks)])
