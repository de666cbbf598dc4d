"""Cross-entropy in float32, and the output head that makes its logits a chunk at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from . import device

CHUNK_TOKENS = 256
LOGIT_COPIES = 4.1  # arrays the size of a chunk's logits that its loss and gradient hold at once


def plain_cross_entropy(logits: mx.array, labels: mx.array) -> mx.array:
    return mx.logsumexp(logits, axis=-1) - logits[mx.arange(len(labels)), labels]


def cross_entropy(logits: mx.array, labels: mx.array) -> mx.array:
    """(tokens, vocabulary), (tokens,) -> (tokens,)"""
    if device.on_gpu():
        return mx.fast.cross_entropy(logits, labels)
    logits = logits.astype(mx.float32)
    fixed = mx.stop_gradient(logits)
    top = fixed.max(axis=-1)
    terms = mx.exp(fixed - top[:, None])
    # The CPU's own version adds the terms one by one, and over a real vocabulary drops 1e-4 of the loss.
    blocks = mx.pad(terms, [(0, 0), (0, -terms.shape[-1] % 256)]).reshape(len(terms), -1, 256)
    total = blocks.sum(axis=-1).sum(axis=-1)
    labelled = (mx.arange(len(logits)), labels)
    # The gradient is the softmax, less one at the label. Autodiff would hold two more arrays of the logits' size.
    loss: Any = mx.custom_function(lambda logits: mx.log(total) - (logits[labelled] - top))
    loss.vjp(lambda _, cotangent, __: (terms * (cotangent / total)[:, None]).at[labelled].subtract(cotangent))
    return loss(logits)


def plain_head_losses(head: nn.Module, hidden: mx.array, labels: mx.array) -> mx.array:
    return cross_entropy(head(hidden), labels)


def head_losses(head: nn.Module, hidden: mx.array, labels: mx.array) -> mx.array:
    """(tokens, width), (tokens,) -> (tokens,). Only one chunk's logits are in use at a time, in either pass.

    Each chunk depends on the one before, or MLX would compute them side by side. It still allocates ahead of what it
    computes. Under a gradient, `device.paced` stops that: evaluating here would keep every array of the forward pass.
    """
    if device.is_gradient_free():
        return _losses_in_turn(head, hidden, labels)
    if head.trainable_parameters():
        return _trained_head_losses(head, hidden, labels)
    return _frozen_head_losses(head, hidden, labels)


def _chunks(*arrays: mx.array) -> Iterator[list[mx.array]]:
    for start in range(0, len(arrays[0]), CHUNK_TOKENS):
        yield [array[start : start + CHUNK_TOKENS] for array in arrays]


def _losses_in_turn(head: nn.Module, hidden: mx.array, labels: mx.array) -> mx.array:
    losses: list[mx.array] = []
    for chunk, chunk_labels in _chunks(hidden, labels):
        if losses and device.is_gradient_free():
            mx.eval(losses[-1])
        losses.append(plain_head_losses(head, mx.depends(chunk, losses[-1:]), chunk_labels))
    return mx.concatenate(losses)


def _frozen_head_losses(head: nn.Module, hidden: mx.array, labels: mx.array) -> mx.array:
    """Takes the gradient while the logits exist, and keeps only that: two products with the head, not three."""
    values: list[mx.array] = []
    slopes: list[mx.array] = []
    for chunk, chunk_labels in _chunks(mx.stop_gradient(hidden), labels):
        losses_of = partial(plain_head_losses, head, labels=chunk_labels)
        (value,), (slope,) = mx.vjp(losses_of, [mx.depends(chunk, values[-1:] + slopes[-1:])], [mx.ones(len(chunk))])
        values.append(value)
        slopes.append(slope)
    losses: Any = mx.custom_function(lambda _: mx.depends(mx.concatenate(values), slopes[-1]))
    losses.vjp(lambda _, cotangent, __: cotangent[:, None].astype(hidden.dtype) * mx.concatenate(slopes))
    return losses(hidden)


def _trained_head_losses(head: nn.Module, hidden: mx.array, labels: mx.array) -> mx.array:
    """The head's own gradient needs each token's weight in the loss, so the backward pass makes the logits again."""
    trained = head.trainable_parameters()

    def weighted_loss(parameters: dict, chunk: mx.array, chunk_labels: mx.array, weights: mx.array) -> mx.array:
        head.update(parameters)
        loss = (plain_head_losses(head, chunk, chunk_labels) * weights).sum()
        head.update(trained)
        return loss

    def backward(_: Any, cotangent: mx.array, output: mx.array) -> tuple[Any, mx.array]:
        total, slopes, earlier = None, [], [output]
        for chunk, *rest in _chunks(hidden, labels, cotangent):
            own, slope = mx.grad(weighted_loss, argnums=(0, 1))(trained, mx.depends(chunk, earlier), *rest)
            total = tree_map(mx.add, total, own) if total else own
            slopes.append(slope)
            earlier = [slope, *(gradient for _, gradient in tree_flatten(total))]
        return total, mx.depends(mx.concatenate(slopes), earlier)

    losses: Any = mx.custom_function(lambda _parameters, hidden: _losses_in_turn(head, hidden, labels))
    losses.vjp(backward)
    return losses(trained, hidden)
