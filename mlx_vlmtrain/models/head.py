"""Reads results from the hidden states that predict a batch's targets: logits, their losses, or a score."""

from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..data.collate import Batch
from ..kernels import device
from ..kernels.cross_entropy import TokenLoss, chunked_losses, cross_entropy


class ScoreHead(nn.Module):
    """Maps a hidden state to one number: a reward model's score, or PPO's value. It starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = mx.zeros(width), mx.zeros(())

    def __call__(self, hidden: mx.array) -> mx.array:
        return hidden.astype(mx.float32) @ self.weight + self.bias


class Output:
    """Holds a forward pass over a batch, which is what an objective sees. Logits are made only when they are read."""

    def __init__(
        self, batch: Batch, features: mx.array, hidden: mx.array, head: nn.Module, score_head: ScoreHead | None
    ) -> None:
        self.batch, self.packing = batch, batch.packing
        self.features = features  # (features, width) as they enter the decoder
        self.hidden = hidden  # (output slots, width) after the decoder's final norm
        self._predicting = hidden[mx.array(self.packing.target_outputs)]  # (targets, width)
        self._head, self._score_head = head, score_head
        self._mode = device.gradient_free if device.is_gradient_free() else nullcontext  # as the pass itself was made

    def map_logits(self, loss: TokenLoss, *columns: mx.array) -> mx.array:
        """Returns `loss(logits, *columns)` for each target, a chunk at a time, and can be differentiated.

        `loss` takes logits (chunk, vocabulary) and the same rows of each column, and gives (chunk,) in float32.
        """
        with self._mode():
            return chunked_losses(self._head, self._predicting, loss, *columns)

    @cached_property
    def losses(self) -> mx.array:
        """Returns the negative log-likelihood of each label, as (targets,)."""
        return self.map_logits(cross_entropy, self.batch.labels)

    @cached_property
    def scores(self) -> mx.array:
        """Returns the score head's number for the state before each label, as (targets,)."""
        assert self._score_head
        return self._score_head(self._predicting)

    def by_sequence(self, values: mx.array) -> list[mx.array]:
        """Splits values of the targets, such as `losses`, into those of each sequence."""
        return list(mx.split(values, list(self.packing.target_offsets[1:-1])))


class Distribution(NamedTuple):
    """Describes what rollouts are sampled from. Their log-probabilities have to be taken under the same."""

    temperature: float
    allowed: np.ndarray  # (vocabulary,) booleans


class SampledHead(nn.Module):
    """Gives the logits of a `Distribution`: scaled by its temperature, and without the tokens that it forbids."""

    def __init__(self, head: nn.Module, distribution: Distribution) -> None:
        super().__init__()
        self.head, self.temperature = head, distribution.temperature
        self._allowed = mx.array(distribution.allowed)

    def __call__(self, x: mx.array) -> mx.array:
        logits = self.head(x)
        logits = logits if self.temperature == 1 else logits / self.temperature
        # Finite, since a kernel that sums in blocks would take infinity from infinity.
        return mx.where(self._allowed, logits, mx.finfo(logits.dtype).min)
