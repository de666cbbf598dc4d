"""The negative log-likelihood of target tokens. Logits exist only for target rows, a chunk at a time."""

from functools import partial

import mlx.core as mx

from ..data.collate import Batch
from ..kernels import device
from ..kernels.recompute import recomputed
from .layers.basic import Linear

CHUNK_TOKENS = 256
LOGIT_COPIES = 4.1  # arrays the size of a chunk's logits that its loss and gradient hold at once


def target_losses(head: Linear, hidden: mx.array, batch: Batch) -> mx.array:
    """(targets,) in float32, from the hidden states of the batch's output rows."""
    hidden = hidden[mx.array(batch.packing.target_outputs)]
    cuts = list(range(CHUNK_TOKENS, len(hidden), CHUNK_TOKENS))
    chunks = zip(mx.split(hidden, cuts), mx.split(batch.labels, cuts)) if cuts else [(hidden, batch.labels)]
    head_trains = bool(head.trainable_parameters())
    losses: list[mx.array] = []
    for rows, labels in chunks:
        if losses:
            rows = mx.depends(rows, losses[-1])  # or MLX would hold every chunk's logits at once
        if device.is_gradient_free():
            losses.append(_losses(head, labels, rows))
        elif head_trains:
            losses.append(recomputed(head, partial(_losses, head, labels), rows))
        else:
            losses.append(_losses_with_gradient(head, labels, rows))
    return mx.concatenate(losses)


def _losses(head: Linear, labels: mx.array, rows: mx.array) -> mx.array:
    return device.cross_entropy(head(rows), labels)


def _losses_with_gradient(head: Linear, labels: mx.array, rows: mx.array) -> mx.array:
    """Takes the gradient now, while the logits exist, and keeps only that: two products with the head, not three."""
    fixed = mx.stop_gradient(rows)
    (losses,), (slopes,) = mx.vjp(partial(_losses, head, labels), [fixed], [mx.ones(len(rows))])
    # Zero in value, and `slopes` in gradient.
    return mx.stop_gradient(losses) + ((rows - fixed) * mx.stop_gradient(slopes)).sum(axis=-1)
