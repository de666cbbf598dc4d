"""Reads results from the hidden states that predict a batch's targets: logits, their losses, or a score."""

from contextlib import nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..data.collate import Batch
from ..kernels import device
from ..kernels.cross_entropy import TokenLoss, chunked_losses, cross_entropy
from ..kernels.filters import NO_FILTERS, Filters, recent_tokens, unpacked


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
        self,
        batch: Batch,
        features: mx.array,
        hidden: mx.array,
        head: nn.Module,
        score_head: ScoreHead | None,
        distribution: "Distribution | None" = None,
    ) -> None:
        """With a `distribution`, the targets were sampled from it, and the logits are its logits."""
        self.batch, self.packing = batch, batch.packing
        self.features = features  # (features, width) as they enter the decoder
        self.hidden = hidden  # (output slots, width) after the decoder's final norm
        self.predicting = hidden[mx.array(self.packing.target_outputs)]  # (targets, width)
        self._head, self._score_head = SampledHead(head, distribution) if distribution else head, score_head
        self._filters = distribution.filters if distribution else NO_FILTERS
        self._mode = device.gradient_free if device.is_gradient_free() else nullcontext  # as the pass itself was made

    def map_logits(self, loss: TokenLoss, *columns: mx.array) -> mx.array:
        """Returns `loss(logits, *columns)` for each target, a chunk at a time, and can be differentiated.

        `loss` takes logits (chunk, vocabulary) and the same rows of each column, and gives (chunk,) in float32.
        """
        if self._filters.truncates:
            loss, columns = partial(_within_support, loss), (self._support, *columns)
        if self._filters.penalizes:
            loss, columns = partial(_penalized, self._filters, loss), (self._recent, *columns)
        with self._mode():
            return chunked_losses(self._head, self.predicting, loss, *columns)

    @cached_property
    def losses(self) -> mx.array:
        """Returns the negative log-likelihood of each label, as (targets,)."""
        return self.map_logits(cross_entropy, self.batch.labels)

    @cached_property
    def scores(self) -> mx.array:
        """Returns the score head's number for the state before each label, as (targets,)."""
        assert self._score_head
        return self._score_head(self.predicting)

    def by_sequence(self, values: mx.array) -> list[mx.array]:
        """Splits values of the targets, such as `losses`, into those of each sequence."""
        return list(mx.split(values, list(self.packing.target_offsets[1:-1])))

    @cached_property
    def _support(self) -> mx.array:
        return mx.array(np.concatenate(self.packing.supports))

    @cached_property
    def _recent(self) -> mx.array:
        answers = np.split(self.packing.labels, self.packing.target_offsets[1:-1])
        return mx.array(np.concatenate([recent_tokens(answer) for answer in answers]))


def _penalized(filters: Filters, loss: TokenLoss, logits: mx.array, recent: mx.array, *columns: mx.array) -> mx.array:
    """Takes the loss of penalized logits. The penalty only scales a logit, so it may follow the temperature."""
    return loss(filters.penalized(logits, recent), *columns)


def _within_support(loss: TokenLoss, logits: mx.array, support: mx.array, *columns: mx.array) -> mx.array:
    """Takes the loss among the tokens that the filters left as each target was drawn.

    To filter again would not do: rounding, a later step or the reference's weights could leave the target itself out.
    """
    return loss(_only(unpacked(support, logits.shape[-1]), logits), *columns)


def _only(kept: mx.array, logits: mx.array) -> mx.array:
    # Finite, since a kernel that sums in blocks would take infinity from infinity.
    return mx.where(kept, logits, mx.finfo(logits.dtype).min)


class Distribution(NamedTuple):
    """Describes what rollouts are sampled from. Their log-probabilities have to be taken under the same."""

    temperature: float
    allowed: np.ndarray  # (vocabulary,) booleans
    filters: Filters = NO_FILTERS  # if they truncate, each sequence has to carry its `support`


class SampledHead(nn.Module):
    """Applies what a `Distribution` does to every token alike: its temperature, and the tokens that it forbids."""

    def __init__(self, head: nn.Module, distribution: Distribution) -> None:
        super().__init__()
        self.head, self.temperature = head, distribution.temperature
        self._allowed = mx.array(distribution.allowed)

    def __call__(self, x: mx.array) -> mx.array:
        logits = self.head(x)
        return _only(self._allowed, logits if self.temperature == 1 else logits / self.temperature)
