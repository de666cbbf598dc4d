"""Write a GGUF file a tensor at a time."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Kind

from ...models.layers.basic import Linear, Quantization
from ...models.tensors import Tensors
from ...system.console import progress

KINDS = {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": Kind.BF16, 8: Kind.Q8_0, 4: Kind.Q4_0}
_HEADS = ("token_embd.weight", "output.weight")
# Matrices that llama.cpp reads in float32 alone, and routers, where a small change picks other experts.
_FLOAT32 = re.compile(r"position_embd|conv1d|shortconv\.conv|mm\.input_projection|ffn_gate_inp")
_BITS = {Kind.Q8_0: 8, Kind.Q4_0: 4}
_FLOATS = {Kind.F32: mx.float32, Kind.F16: mx.float16, Kind.BF16: mx.bfloat16}
PIECE_VALUES = 2**24


def write_file(path: Path, architecture: str, keys: Mapping[str, Any], tensors: Tensors, kind: Kind) -> None:
    """Empties `tensors`. `kind` is for the matrices."""
    writer = gguf.GGUFWriter(path, architecture)
    file_type = gguf.LlamaFileType["ALL_F32" if kind == Kind.F32 else f"MOSTLY_{kind.name}"]
    stamp = {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    for key, value in {**stamp, **keys}.items():
        # llama.cpp wants its counts unsigned, but the numbers in its lists signed.
        own = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, own)
    kinds = {
        name: kind_for(tensor, kind, name in _HEADS) if _takes_any_kind(name, tensor) else Kind.F32
        for name, tensor in tensors.items()
    }
    for name, own_kind in kinds.items():
        shape = gguf.quant_shape_to_byte_shape(tensors[name].shape, own_kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, own_kind in progress(kinds.items(), desc=f"Writing {path.name}", unit=" tensors", leave=False):
        writer.write_tensor_data(encoded(tensors.pop(name), own_kind))
        mx.clear_cache()
    writer.close()


def kind_for(tensor: mx.array, wanted: Kind, is_head: bool) -> Kind:
    """Of a linear layer's weight."""
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    if tensor.shape[-1] % block:
        return Kind.F16
    return Kind.Q8_0 if wanted == Kind.Q4_0 and is_head else wanted  # four bits cost most there


def _takes_any_kind(name: str, tensor: mx.array) -> bool:
    return tensor.ndim == (3 if name.endswith("_exps.weight") else 2) and not _FLOAT32.search(name)


def encoded(tensor: mx.array, kind: Kind) -> np.ndarray:
    """Its bytes, by row."""
    result = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    for piece in _pieces(tensor):
        values = np.ascontiguousarray(np.array(tensor[piece].astype(mx.float32)))
        result[piece] = gguf.quantize(values, kind).view(np.uint8)
    return result


def round_as_written(linear: Linear, kind: Kind, dtype: mx.Dtype) -> None:
    """Q8_0 and Q4_0 are cases of MLX's own quantization, so the layer takes hardly more memory than its file."""
    linear.dequantize()
    weight = linear.weight
    if kind not in _BITS:
        linear.weight = weight.astype(_FLOATS[kind]).astype(dtype)
    else:
        bits, (group, size) = _BITS[kind], gguf.GGML_QUANT_SIZES[kind]
        blocks = mx.array(encoded(weight, kind)).reshape(*weight.shape[:-1], -1, size)  # a float16 scale, then steps
        steps = blocks[..., 2:]
        if bits == 8:
            steps = steps ^ 128  # from signed
        else:  # a byte holds steps half a block apart, and MLX wants neighbours
            steps = mx.concatenate([steps & 15, steps >> 4], axis=-1)
            steps = steps[..., ::2] | (steps[..., 1::2] << 4)
        linear.weight = steps.flatten(-2).view(mx.uint32)
        linear.scales = blocks[..., :2].flatten(-2).view(mx.float16).astype(dtype)
        linear.biases = linear.scales * -(2 ** (bits - 1))
        linear.__dict__["quantization"] = Quantization(group, bits)
    mx.eval(linear.parameters())


def _pieces(tensor: mx.array) -> list[slice]:
    """A table of billions of values must not be widened to float32 whole."""
    rows = max(1, PIECE_VALUES // math.prod(tensor.shape[1:]))
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)] if tensor.ndim > 1 else [slice(None)]
