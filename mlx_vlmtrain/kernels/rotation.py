"""This module applies RoPE's rotation to pairs of channels, in one pass and with no concatenation."""

from functools import partial
from typing import Any

import mlx.core as mx

from . import device


def plain_rotate(pairs: mx.array, matrices: mx.array) -> mx.array:
    return mx.einsum("...ijf,...jf->...if", matrices, pairs).astype(pairs.dtype)


def rotate(pairs: mx.array, matrices: mx.array) -> mx.array:
    """Multiplies each pair in (..., 2, frequencies) by its constant matrix in (..., 2, 2, frequencies)."""
    if not device.expects_backward():
        return _product(pairs, matrices)
    turn: Any = mx.custom_function(lambda pairs: _product(device.untraced(pairs), matrices))
    turn.vjp(lambda _, cotangent, __: _product(cotangent, matrices.swapaxes(-3, -2)))  # the inverse rotation
    return turn(pairs)


def _product(pairs: mx.array, matrices: mx.array) -> mx.array:
    columns = (column.squeeze(-2) for column in mx.split(matrices, 2, axis=-2))  # each (..., 2, frequencies)
    return _weighted_sum(*mx.split(pairs, 2, axis=-2), *columns)


@partial(device.compiled, shapeless=True)
def _weighted_sum(a: mx.array, b: mx.array, first: mx.array, second: mx.array) -> mx.array:
    return (a * first + b * second).astype(a.dtype)
