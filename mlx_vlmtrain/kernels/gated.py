"""The gated activation in the middle of a Llama-style MLP."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from . import device

Activation = Callable[[mx.array], mx.array]


def plain_gated(act: Activation, gate: mx.array, up: mx.array) -> mx.array:
    return act(gate) * up


def gated(act: Activation, gate: mx.array, up: mx.array) -> mx.array:
    """Taking the slope in the forward pass keeps three of these wide arrays for the backward pass, not five."""
    if device.is_gradient_free():
        return plain_gated(act, gate, up)
    fixed_gate, fixed_up = mx.stop_gradient(gate), mx.stop_gradient(up)
    (activated,), (slope,) = mx.vjp(act, [fixed_gate], [fixed_up])  # slope is act'(gate) * up
    product: Any = mx.custom_function(lambda _gate, _up: mx.depends(activated * fixed_up, slope))
    product.vjp(lambda _, cotangent, __: (cotangent * slope, cotangent * activated))
    return product(gate, up)
