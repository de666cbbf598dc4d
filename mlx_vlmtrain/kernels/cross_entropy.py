"""Cross-entropy in float32, and the output head that makes its logits a chunk at a time."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import device
from .recompute import recomputed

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
    """(tokens, width), (tokens,) -> (tokens,). Only one chunk's logits exist at a time, in either pass."""
    cuts = list(range(CHUNK_TOKENS, len(hidden), CHUNK_TOKENS))
    chunks = zip(mx.split(hidden, cuts), mx.split(labels, cuts)) if cuts else [(hidden, labels)]
    losses: list[mx.array] = []
    for chunk, chunk_labels in chunks:
        losses_of = partial(plain_head_losses, head, labels=chunk_labels)
        if losses:
            chunk = mx.depends(chunk, losses[-1])  # or MLX would hold every chunk's logits at once
        if device.is_gradient_free():
            losses.append(losses_of(chunk))
        elif head.trainable_parameters():
            losses.append(recomputed(head, losses_of, chunk))
        else:
            # Take the gradient now, while the logits exist, and keep only that: two products with the head, not three.
            fixed = mx.stop_gradient(chunk)
            (values,), (slopes,) = mx.vjp(losses_of, [fixed], [mx.ones(len(chunk))])
            carrier = ((chunk - fixed) * mx.stop_gradient(slopes)).sum(axis=-1)  # zero, with `slopes` as its gradient
            losses.append(mx.stop_gradient(values) + carrier)
    return mx.concatenate(losses)
