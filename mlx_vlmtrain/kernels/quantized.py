"""This module multiplies by a quantized weight, which never exists whole in floats."""

from functools import reduce
from typing import Any, NamedTuple

import mlx.core as mx

from . import device

UNPACKED_VALUES = 2**22  # the most values of a weight that are unpacked at a time


class Quantization(NamedTuple):
    group_size: int
    bits: int
    mode: str = "affine"


class Packed(NamedTuple):
    """Holds a quantized weight of (outputs, inputs)."""

    weight: mx.array
    scales: mx.array  # (outputs, inputs / group_size)
    biases: mx.array | None
    quantization: Quantization

    def unpack(self, outputs: mx.array | slice = slice(None)) -> mx.array:
        biases = None if self.biases is None else self.biases[outputs]
        return mx.dequantize(self.weight[outputs], self.scales[outputs], biases, *self.quantization)


Weight = mx.array | Packed


def quantized(weight: mx.array, quantization: Quantization) -> Packed:
    packed, scales, *biases = mx.quantize(weight, *quantization)
    return Packed(packed, scales, biases[0] if biases else None, quantization)


def unpacked(weight: Weight, outputs: mx.array | None = None) -> mx.array:
    """Returns a weight in floats, or these rows of it."""
    if isinstance(weight, Packed):
        return weight.unpack(slice(None) if outputs is None else outputs)
    return weight if outputs is None else weight[outputs]


def arrays_of(weight: Weight) -> list[mx.array]:
    """Returns a float weight alone, or a packed one with its scales and any biases."""
    return [part for part in weight if isinstance(part, mx.array)] if isinstance(weight, Packed) else [weight]


def cast(weight: Weight, dtype: mx.Dtype) -> Weight:
    """Casts a float weight, or the scales and biases of an affine one."""
    if isinstance(weight, Packed):
        assert weight.biases is not None
        return weight._replace(scales=weight.scales.astype(dtype), biases=weight.biases.astype(dtype))
    return weight.astype(dtype)


def plain_quantized_product(x: mx.array, packed: Packed) -> mx.array:
    return x @ packed.unpack().T


def quantized_product(x: mx.array, packed: Packed) -> mx.array:
    if not device.prefers_dense_product(x.size // x.shape[-1]):
        return mx.quantized_matmul(x, packed.weight, packed.scales, packed.biases, True, *packed.quantization)
    # Left to autodiff, every unpacked piece would be kept for the backward pass.
    product: Any = mx.custom_function(lambda x: _in_pieces(x, packed, transpose=True))
    product.vjp(lambda _, cotangent, __: _in_pieces(cotangent, packed, transpose=False))
    return product(x)


def _in_pieces(x: mx.array, packed: Packed, transpose: bool) -> mx.array:
    """Returns x @ weight.T, or else x @ weight for the input's gradient, unpacking a few rows at a time."""
    outputs, groups = packed.scales.shape
    size = max(UNPACKED_VALUES // (groups * packed.quantization.group_size), 1)
    results: list[mx.array] = []
    for start in range(0, outputs, size):
        part = slice(start, start + size)
        # Waiting for the last product keeps one unpacked piece alive at a time.
        waiting = mx.depends(packed.weight, results[-1] if results else x)
        piece = packed._replace(weight=waiting).unpack(part).astype(x.dtype)
        results.append(x @ piece.T if transpose else x[..., part] @ piece)
    return mx.concatenate(results, axis=-1) if transpose else reduce(mx.add, results)
