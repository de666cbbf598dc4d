"""This module does gradient checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from . import device

Function = Callable[..., list[mx.array]]


def checkpointed(module: nn.Module, function: Function, inputs: Sequence[mx.array]) -> list[mx.array]:
    """Returns `function(*inputs)` under gradient checkpointing.

    `function` may use the parameters of `module`, and must draw no random numbers without a key. Unlike
    `mx.checkpoint`, this ties the second pass to the arrival of the gradient, and the next layer's to the end of this
    one's. MLX orders work breadth-first, and would otherwise have many layers' activations alive at once.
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


def checkpointed_call(function: Callable[..., mx.array], inputs: Sequence[mx.array]) -> mx.array:
    """Calls a function that has no parameters under gradient checkpointing."""
    return checkpointed(nn.Module(), lambda *arrays: [function(*arrays)], inputs)[0]


def run_with_arrays(
    module: nn.Module, function: Function, inputs: list[mx.array], checkpointing: bool
) -> list[mx.array]:
    """Runs a layer that takes or returns more arrays than the hidden states, which come first in both."""
    return checkpointed(module, function, inputs) if checkpointing and device.expects_backward() else function(*inputs)


def run_layer(module: nn.Module, x: mx.array, *arguments: Any, checkpointing: bool) -> mx.array:
    """Runs a decoder layer, with gradient checkpointing if that is asked for and a backward pass is expected."""
    return run_with_arrays(module, lambda x: [module(x, *arguments)], [x], checkpointing)[0]


def run_block(module: nn.Module, x: mx.array, *arguments: Any, checkpointing: bool) -> mx.array:
    """Runs a tower's block as `run_layer` does. With no gradient, it evaluates each block to free its activations."""
    if not device.is_gradient_free():
        return run_layer(module, x, *arguments, checkpointing=checkpointing)
    x = module(x, *arguments)
    mx.async_eval(x)
    return x
