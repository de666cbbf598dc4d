"""The negative log-likelihood of target tokens. Logits exist only for the slots that predict one."""

import mlx.core as mx

from ..data.collate import Batch
from ..kernels.cross_entropy import head_losses
from .layers.basic import Linear


def target_losses(head: Linear, hidden: mx.array, batch: Batch) -> mx.array:
    """(targets,) in float32, from the hidden states of the batch's output slots."""
    predicting = hidden[mx.array(batch.packing.target_outputs)]  # (targets, width)
    return head_losses(head, predicting, batch.labels)
