"""What is minimized. An objective returns sums; only the learner divides, by a count over the whole update."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...data.example import Example


class Lesson(NamedTuple):
    """An example, with what else is needed to learn from it."""

    example: Example
    seed: tuple[int, ...] = ()  # of its dropout masks
    reference: np.ndarray | None = None  # the log-probability of each of its sequences under the reference


class Objective:
    """Supervised tuning: the negative log-likelihood of each target token."""

    names: tuple[str, ...] = ("loss",)  # of the sums; the first is minimized
    needs_reference = False

    def __init__(self, beta: float) -> None:
        self.beta = beta

    def count(self, example: Example) -> int:
        return example.targets

    def sums(self, lessons: Sequence[Lesson], losses: mx.array, offsets: Sequence[int]) -> list[mx.array]:
        """Sequence i of the micro-batch has the targets whose losses are losses[offsets[i] : offsets[i + 1]]."""
        return [losses.sum()]


def _pair_log_probabilities(losses: mx.array, offsets: Sequence[int]) -> mx.array:
    """(pairs, 2): of the chosen answer, then the rejected."""
    return -mx.stack([part.sum() for part in mx.split(losses, list(offsets[1:-1]))]).reshape(-1, 2)


class _Preference(Objective):
    names = ("loss", "reward_margin", "reward_accuracy")

    def count(self, example: Example) -> int:
        return 1

    def _with_rewards(self, losses: mx.array, rewards: mx.array) -> list[mx.array]:
        margins = rewards[:, 0] - rewards[:, 1]
        return [losses.sum(), margins.sum(), (margins > 0).sum().astype(mx.float32)]


class DPO(_Preference):
    needs_reference = True

    def sums(self, lessons: Sequence[Lesson], losses: mx.array, offsets: Sequence[int]) -> list[mx.array]:
        reference = mx.array(np.array([lesson.reference for lesson in lessons]))
        rewards = self.beta * (_pair_log_probabilities(losses, offsets) - reference)
        return self._with_rewards(_sigmoid_loss(rewards), rewards)


class ORPO(_Preference):
    """The chosen answer's mean loss, plus beta times a sigmoid loss on the log odds of the two answers."""

    def sums(self, lessons: Sequence[Lesson], losses: mx.array, offsets: Sequence[int]) -> list[mx.array]:
        means = _pair_log_probabilities(losses, offsets) / mx.array(np.diff(offsets).reshape(-1, 2))
        log_odds = means - mx.log(-mx.expm1(mx.minimum(means, -1e-7)))  # a certain answer would have infinite odds
        return self._with_rewards(self.beta * _sigmoid_loss(log_odds) - means[:, 0], self.beta * means)


def _sigmoid_loss(scores: mx.array) -> mx.array:
    return mx.logaddexp(0, scores[:, 1] - scores[:, 0])


OBJECTIVES: dict[str, type[Objective]] = {"sft": Objective, "dpo": DPO, "orpo": ORPO}
