"""How files hold a layer's experts. Ours are three tensors of (experts, outputs, inputs), as mlx-vlm's are."""

import re
from typing import Any

import mlx.core as mx

from .family import Naming, Tensors

_NUMBERED = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.\w+)")


def read_experts(tensors: Tensors, config: Any) -> Tensors:
    """From a tensor for each expert, or from gate and up side by side, either way round."""
    result: Tensors = {}
    numbered: dict[str, dict[int, mx.array]] = {}
    for name, tensor in tensors.items():
        part, match = name.rpartition(".")[0], _NUMBERED.fullmatch(name)
        if match:
            numbered.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = tensor
        elif name.endswith((".experts.gate_up_proj", ".experts.down_proj")) and tensor.ndim == 3:
            upright = tensor.swapaxes(1, 2) if _is_transposed(tensors, part, config) else tensor
            pieces = {"down": upright} if name.endswith("down_proj") else dict(zip(("gate", "up"), _halves(upright)))
            # A view would keep the whole of the file's tensor, and be copied by every product.
            result |= {f"{part}.{own}_proj.weight": mx.contiguous(piece) for own, piece in pieces.items()}
        else:
            result[name] = tensor
    return result | {name: mx.stack([own[number] for number in sorted(own)]) for name, own in numbered.items()}


def _halves(tensor: mx.array) -> tuple[mx.array, mx.array]:
    return tensor[:, : tensor.shape[1] // 2], tensor[:, tensor.shape[1] // 2 :]


def _is_transposed(tensors: Tensors, experts: str, config: Any) -> bool:
    """Gate and up may be square, and so may down, but never both."""
    width, down = config.text_config.hidden_size, tensors.get(f"{experts}.down_proj")
    gate_up = tensors.get(f"{experts}.gate_up_proj")
    return (down is not None and down.shape[1] != width) or (gate_up is not None and gate_up.shape[2] != width)


def write_experts(tensors: Tensors, naming: Naming, published_transposed: bool = False) -> Tensors:
    """For all but mlx-vlm, gate and up are side by side."""
    if naming == "mlx":
        return tensors
    result, transposed = dict(tensors), published_transposed and naming == "hub"
    for name in tensors:
        if name.endswith(".experts.down_proj.weight"):
            part = name.removesuffix(".down_proj.weight")
            gate, up, down = (result.pop(f"{part}.{own}_proj.weight") for own in ("gate", "up", "down"))
            for own, tensor in (("gate_up_proj", mx.concatenate([gate, up], axis=1)), ("down_proj", down)):
                result[f"{part}.{own}"] = tensor.swapaxes(1, 2) if transposed else tensor
    return result
