"""The gated activation in the middle of a Llama-style MLP."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from . import device

Activation = Callable[[mx.array], mx.array]


def plain_gated(act: Activation, gate: mx.array, up: mx.array) -> mx.array:
    return act(gate) * up


def gated(act: Activation, gate: mx.array, up: mx.array) -> mx.array:
    """Taking the slope in the forward pass keeps three of these wide arrays for the backward pass, not five.

    It also lets a GPU fuse the slope, which it could not in the backward pass.
    """
    if not device.expects_backward():
        return _fused(plain_gated, act)(gate, up)
    fixed_gate, fixed_up = device.untraced(gate), device.untraced(up)
    activated, slope = _fused(_with_slope, act)(fixed_gate, fixed_up)
    product: Any = mx.custom_function(lambda _gate, _up: mx.depends(activated * fixed_up, slope))
    product.vjp(lambda _, cotangent, __: (cotangent * slope, cotangent * activated))
    return product(gate, up)


def _with_slope(act: Activation, gate: mx.array, up: mx.array) -> tuple[mx.array, mx.array]:
    (activated,), (slope,) = mx.vjp(act, [gate], [up])  # slope is act'(gate) * up
    return activated, slope


@cache
def _fused(function: Callable[..., Any], act: Activation) -> Callable[..., Any]:
    return device.compiled(partial(function, act), shapeless=True)
