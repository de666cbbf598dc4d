"""Recomputation: keep a layer's input, and compute its activations again in the backward pass."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from . import device


def recomputed(module: nn.Module, function: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    """`function(x)`, which uses the parameters of `module` and draws no random numbers without a key.

    Unlike `mx.checkpoint`, this ties the second pass to the arrival of the gradient, and the next layer's to the end
    of this one's. MLX orders work breadth-first, and would otherwise have many layers' activations alive at once.
    """
    trained = dict(tree_flatten(module.trainable_parameters()))

    def pure(x: mx.array, *parameters: mx.array) -> mx.array:
        # Parameters must be arguments: one that is captured gets a zero gradient, silently.
        module.update(tree_unflatten(list(zip(trained, parameters))) if trained else {})
        result = function(x)
        module.update(tree_unflatten(list(trained.items())) if trained else {})
        return result

    def backward(arrays: list[mx.array], cotangent: mx.array, output: mx.array) -> list[mx.array]:
        _, gradients = mx.vjp(pure, [mx.depends(arrays[0], cotangent), *arrays[1:]], [cotangent])
        return [mx.depends(gradients[0], gradients), *gradients[1:]]

    forward: Any = mx.custom_function(lambda arrays: pure(*arrays))
    forward.vjp(backward)
    return forward([x, *trained.values()])


def run_layer(module: nn.Module, x: mx.array, *arguments: Any, recompute: bool) -> mx.array:
    if recompute and device.expects_backward():
        return recomputed(module, lambda x: module(x, *arguments), x)
    return module(x, *arguments)


def run_block(module: nn.Module, x: mx.array, *arguments: Any, recompute: bool) -> mx.array:
    """As `run_layer`, for a tower. With no gradient, each block's activations go before the next block's come."""
    if not device.is_gradient_free():
        return run_layer(module, x, *arguments, recompute=recompute)
    x = module(x, *arguments)
    mx.async_eval(x)
    return x
