"""Recomputation: keep a layer's input, and compute its activations again in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from . import device

Function = Callable[..., list[mx.array]]


def recomputed(module: nn.Module, function: Function, inputs: Sequence[mx.array]) -> list[mx.array]:
    """`function(*inputs)`, which uses the parameters of `module` and draws no random numbers without a key.

    Unlike `mx.checkpoint`, this ties the second pass to the arrival of the gradient, and the next layer's to the end
    of this one's. MLX orders work breadth-first, and would otherwise have many layers' activations alive at once.
    """
    trained, count = dict(tree_flatten(module.trainable_parameters())), len(inputs)

    def pure(*arrays: mx.array) -> list[mx.array]:
        # Whatever has a gradient must be an argument: an array that is captured gets a zero one, silently.
        module.update(tree_unflatten(list(zip(trained, arrays[count:]))) if trained else {})
        results = function(*arrays[:count])
        module.update(tree_unflatten(list(trained.items())) if trained else {})
        return results

    def backward(arrays: list[mx.array], cotangents: list[mx.array], _: Any) -> list[mx.array]:
        _, gradients = mx.vjp(pure, [mx.depends(arrays[0], cotangents[0]), *arrays[1:]], cotangents)
        return [mx.depends(gradients[0], gradients), *gradients[1:]]

    forward: Any = mx.custom_function(lambda arrays: pure(*arrays))
    forward.vjp(backward)
    return forward([*inputs, *trained.values()])


def recomputed_call(function: Callable[..., mx.array], inputs: Sequence[mx.array]) -> mx.array:
    """For a function with no parameters."""
    return recomputed(nn.Module(), lambda *arrays: [function(*arrays)], inputs)[0]


def run_with_arrays(module: nn.Module, function: Function, inputs: list[mx.array], recompute: bool) -> list[mx.array]:
    """For a layer that takes or gives more than the hidden states, which come first in both."""
    return recomputed(module, function, inputs) if recompute and device.expects_backward() else function(*inputs)


def run_layer(module: nn.Module, x: mx.array, *arguments: Any, recompute: bool) -> mx.array:
    return run_with_arrays(module, lambda x: [module(x, *arguments)], [x], recompute)[0]


def run_block(module: nn.Module, x: mx.array, *arguments: Any, recompute: bool) -> mx.array:
    """As `run_layer`, for a tower. With no gradient, each block's activations go before the next block's come."""
    if not device.is_gradient_free():
        return run_layer(module, x, *arguments, recompute=recompute)
    x = module(x, *arguments)
    mx.async_eval(x)
    return x
