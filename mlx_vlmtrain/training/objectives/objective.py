"""What is minimized. An objective returns sums; only the learner divides, by a count over the whole update."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...data.collate import Packing
from ...data.example import Example, TokenSequence
from ...inference.engine import Output

CENTRING = 0.001  # the weight of what keeps a reward model's scores near zero


@dataclass
class Rollout:
    """A sampled answer, and what is found out about it on the way to the learner."""

    sequence: TokenSequence  # the prompt, and the answer as its targets
    is_truncated: bool
    reward: float | None = None  # None if no reward applies to it
    # Its "advantages"; its log-probabilities as "sampled" and under the "reference"; PPO's "values" and "returns".
    per_token: dict[str, np.ndarray] = field(default_factory=dict)


class Datum(NamedTuple):
    """An example, with what else is needed to learn from it."""

    example: Example
    seed: tuple[int, ...] = ()  # of its dropout masks
    reference: np.ndarray | None = None  # the log-probability of each of its sequences under the reference
    attempts: tuple[Rollout, ...] = ()  # one for each of its sequences, if they were sampled


class Objective:
    """Supervised tuning: the negative log-likelihood of each target token."""

    names: tuple[str, ...] = ("loss",)  # of the sums; the first is minimized
    needs_reference = False

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def count(self, example: Example) -> int:
        return example.targets

    def sums(self, lessons: Sequence[Datum], output: Output, packing: Packing) -> list[mx.array]:
        """Over one micro-batch, whose sequences are those of the lessons, in order."""
        return [output.losses.sum()]


def _pair_log_probabilities(output: Output, packing: Packing) -> mx.array:
    """(pairs, 2): of the chosen answer, then the rejected."""
    parts = mx.split(output.losses, list(packing.target_offsets[1:-1]))
    return -mx.stack([part.sum() for part in parts]).reshape(-1, 2)


class _Preference(Objective):
    names = ("loss", "reward_margin", "reward_accuracy")

    def count(self, example: Example) -> int:
        return 1

    def _with_rewards(self, losses: mx.array, rewards: mx.array) -> list[mx.array]:
        margins = rewards[:, 0] - rewards[:, 1]
        return [losses.sum(), margins.sum(), (margins > 0).sum().astype(mx.float32)]


class DPO(_Preference):
    needs_reference = True

    def sums(self, lessons: Sequence[Datum], output: Output, packing: Packing) -> list[mx.array]:
        reference = mx.array(np.array([lesson.reference for lesson in lessons]))
        rewards = self.beta * (_pair_log_probabilities(output, packing) - reference)
        return self._with_rewards(_sigmoid_loss(rewards), rewards)


class ORPO(_Preference):
    """The chosen answer's mean loss, plus beta times a sigmoid loss on the log odds of the two answers."""

    def sums(self, lessons: Sequence[Datum], output: Output, packing: Packing) -> list[mx.array]:
        means = _pair_log_probabilities(output, packing) / mx.array(np.diff(packing.target_offsets).reshape(-1, 2))
        log_odds = means - mx.log(-mx.expm1(mx.minimum(means, -1e-7)))  # a certain answer would have infinite odds
        return self._with_rewards(self.beta * _sigmoid_loss(log_odds) - means[:, 0], self.beta * means)


class BradleyTerryLoss(_Preference):
    """A reward model's. Each sequence has one output, after its whole answer, which the score head reads."""

    def sums(self, lessons: Sequence[Datum], output: Output, packing: Packing) -> list[mx.array]:
        assert output.scores is not None
        scores = output.scores.reshape(-1, 2)
        # Of each pair, and not of the batch's mean, which would make the loss depend on how an update is split.
        return self._with_rewards(_sigmoid_loss(scores) + CENTRING * scores.sum(axis=1).abs(), scores)


def _sigmoid_loss(scores: mx.array) -> mx.array:
    return mx.logaddexp(0, scores[:, 1] - scores[:, 0])


OBJECTIVES: dict[str, type[Objective]] = {"sft": Objective, "dpo": DPO, "orpo": ORPO, "reward": BradleyTerryLoss}
