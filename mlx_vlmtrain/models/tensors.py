"""Read tensor files, and translate between their axis orders and ours."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from ..errors import InputError
from .family import Family, Tensors

_CONVOLUTION = re.compile(r"patch_embed(ding|\.proj)|conv|downsample")  # experts and some tables have three axes too
EARLY_ADAPTER_NAMES = {"A": "lora_a", "B": "lora_b"}  # in mlx-vlm's first format


def read_tensors(file: Path) -> Tensors:
    """Lazily: a tensor is read when it is first evaluated."""
    try:
        with safe_open(file, "numpy"):  # checks the header against the file's size
            pass
        tensors = mx.load(str(file), format="safetensors")
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{file} is missing, damaged or incomplete ({error}). Download or copy it again; in a Git clone, run "
            "`git lfs pull`."
        ) from None
    assert isinstance(tensors, dict)
    return tensors


def has_torch_axes(tensors: Mapping[str, mx.array]) -> bool:
    """PyTorch has a patch convolution's colour channels second; MLX has them last."""
    return any(tensor.ndim >= 4 and tensor.shape[1] == 3 and tensor.shape[-1] != 3 for tensor in tensors.values())


def to_ours(family: Family, name: str, tensor: mx.array, from_torch: bool) -> mx.array:
    if from_torch:
        return mx.moveaxis(tensor, 1, -1) if _is_convolution(name, tensor) else tensor
    return tensor.astype(mx.float32) - 1 if family.mlx_offset(name) else tensor


def from_ours(family: Family, name: str, tensor: mx.array, to_torch: bool) -> mx.array:
    if to_torch:
        return mx.moveaxis(tensor, -1, 1) if _is_convolution(name, tensor) else tensor
    return tensor + 1 if family.mlx_offset(name) else tensor


def _is_convolution(name: str, tensor: mx.array) -> bool:
    return tensor.ndim > 2 and _CONVOLUTION.search(name) is not None


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
