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

from ...models.tensors import Tensors
from ...system.console import progress

KINDS = {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": Kind.BF16, 8: Kind.Q8_0, 4: Kind.Q4_0}
_HEADS = ("token_embd.weight", "output.weight")
_NO_PRODUCT = re.compile(r"position_embd|conv1d")  # matrices that llama.cpp reads in float32 alone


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
        name: Kind.F32 if _NO_PRODUCT.search(name) else kind_for(tensor, kind, name in _HEADS)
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
    if tensor.ndim != 2:
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    if tensor.shape[-1] % block:
        return Kind.F16
    return Kind.Q8_0 if wanted == Kind.Q4_0 and is_head else wanted  # four bits cost most there


def encoded(tensor: mx.array, kind: Kind) -> np.ndarray:
    return gguf.quantize(np.ascontiguousarray(np.array(tensor.astype(mx.float32))), kind)
