"""What is read from the hidden states that predict a target: its negative log-likelihood, or a score."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..kernels.cross_entropy import head_losses


class Distribution(NamedTuple):
    """What answers are sampled from, and so what their log-probabilities must be of."""

    temperature: float
    allowed: np.ndarray  # (vocabulary,) booleans


def target_losses(head: nn.Module, predicting: mx.array, labels: mx.array, sampled: Distribution | None) -> mx.array:
    """(targets, width) -> (targets,) in float32. Logits exist only for these slots."""
    return head_losses(_SampledHead(head, sampled) if sampled else head, predicting, labels)


class _SampledHead(nn.Module):
    def __init__(self, head: nn.Module, distribution: Distribution) -> None:
        super().__init__()
        self.head, self.temperature = head, distribution.temperature
        self._allowed = mx.array(distribution.allowed)

    def __call__(self, x: mx.array) -> mx.array:
        logits = self.head(x)
        logits = logits if self.temperature == 1 else logits / self.temperature
        # Finite, since a kernel that sums in blocks would take infinity from infinity.
        return mx.where(self._allowed, logits, mx.finfo(logits.dtype).min)


class ScoreHead(nn.Module):
    """One number for a hidden state: a reward model's score, or PPO's value. It starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = mx.zeros(width), mx.zeros(())

    def __call__(self, hidden: mx.array) -> mx.array:
        return hidden.astype(mx.float32) @ self.weight + self.bias
