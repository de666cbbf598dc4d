"""GRPO and PPO: make the sampled tokens that did better than expected more likely, and the others less."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from ...config import TrainConfig, uses_of_samples
from ...data.collate import Packing
from ...inference.engine import Output
from .objective import Datum, Objective, Rollout

Group = Sequence[Rollout]  # the answers to one prompt
Gather = Callable[[list[float]], list[list[float]]]  # every rank's numbers
SPREAD_FLOOR = 1e-4  # added to a group's deviation
VALUE_WEIGHT, VALUE_CLIP = 0.1, 0.2


def are_equal(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) < 2


class Policy(Objective):
    """Its sums are over tokens, and the divisor is all the tokens that the update sampled."""

    has_values = False

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config.beta)
        self.uses = uses_of_samples(config)
        self._least, self._most = 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon)
        self.names = ("loss", "clipped_share") if self.uses > 1 else ("loss",)
        self.names += ("kl",) * bool(self.beta) + ("value_loss",) * self.has_values

    @property
    def needs_sampled(self) -> bool:
        """Whether the log-probabilities at sampling time are needed before the first gradient is taken."""
        return self.uses > 1 or self.has_values

    @abstractmethod
    def worth_learning(self, group: Group) -> list[Rollout]:
        """Those that have any gradient. The others cost no pass."""

    @abstractmethod
    def set_advantages(self, groups: Sequence[Group], gather: Gather) -> None:
        """Of this rank's groups."""

    def _clipped(self, lessons: Sequence[Datum], output: Output) -> tuple[mx.array, mx.array, list[mx.array]]:
        """Each token's loss and its ratio to the probability that it was sampled with, and the sums to report."""
        now, advantages = -output.losses, _per_token(lessons, "advantages")
        ratios = mx.exp(now - (_per_token(lessons, "sampled") if self.uses > 1 else mx.stop_gradient(now)))
        free, held = ratios * advantages, mx.clip(ratios, self._least, self._most) * advantages
        is_clipped = held < free
        reported = [is_clipped.sum().astype(mx.float32)] if self.uses > 1 else []
        return -mx.where(is_clipped, held, free), ratios, reported


def divergence(log_probabilities: mx.array, reference: mx.array) -> mx.array:
    """For each sampled token, an estimate of the KL from the reference that is never negative."""
    gap = reference - log_probabilities
    return mx.exp(gap) - gap - 1


class GRPO(Policy):
    """An answer is measured against the others to its prompt."""

    def worth_learning(self, group: Group) -> list[Rollout]:
        advantages = _within_group(group)
        return [attempt for attempt, advantage in zip(group, advantages) if advantage or self.beta]

    def set_advantages(self, groups: Sequence[Group], gather: Gather) -> None:
        for group in groups:
            for attempt, advantage in zip(group, _within_group(group)):
                attempt.per_token["advantages"] = np.full(attempt.sequence.targets, advantage)

    def sums(self, lessons: Sequence[Datum], output: Output, packing: Packing) -> list[mx.array]:
        losses, ratios, reported = self._clipped(lessons, output)
        if not self.beta:
            return [losses.sum(), *reported]
        kl = divergence(-output.losses, _per_token(lessons, "reference"))
        # The ratio is 1 on a first use, but its gradient is not 0: it makes this the gradient of the true KL.
        return [(losses + self.beta * kl * ratios).sum(), *reported, kl.sum()]


def _within_group(group: Group) -> list[float]:
    rewards = [attempt.reward for attempt in group]
    if are_equal(rewards):
        return [0.0] * len(group)
    known = np.array([reward for reward in rewards if reward is not None])
    mean, spread = known.mean(), known.std(ddof=1) + SPREAD_FLOOR
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


class PPO(Policy):
    """A token is measured against what a value head, on the policy's own hidden states, expected before it."""

    has_values = True

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._gamma, self._lambda = config.gamma, config.gae_lambda

    def worth_learning(self, group: Group) -> list[Rollout]:
        return [attempt for attempt in group if attempt.reward is not None]

    def set_advantages(self, groups: Sequence[Group], gather: Gather) -> None:
        tables = []
        for attempt in (attempt for group in groups for attempt in self.worth_learning(group)):
            own = attempt.per_token
            own["advantages"] = self._estimate(attempt)
            own["returns"] = own["advantages"] + own["values"]
            tables.append(own)
        everything = np.concatenate([[], *(own["advantages"] for own in tables)])
        count, total, squares = np.sum(gather([len(everything), everything.sum(), everything @ everything]), axis=0)
        mean = total / max(count, 1)
        spread = np.sqrt(max(squares / max(count, 1) - mean**2, 0) + 1e-8)
        for own in tables:
            own["advantages"] = (own["advantages"] - mean) / spread

    def _estimate(self, attempt: Rollout) -> np.ndarray:
        """Generalized advantage estimation, from the last token back."""
        own = attempt.per_token
        values = own["values"]
        rewards = -self.beta * np.maximum(own["sampled"] - own["reference"], 0) if self.beta else np.zeros(len(values))
        rewards[-1] += attempt.reward
        surprises = rewards + self._gamma * np.append(values[1:], 0) - values
        advantages, later = np.zeros(len(values)), 0.0
        for index in reversed(range(len(values))):
            advantages[index] = later = surprises[index] + self._gamma * self._lambda * later
        return advantages

    def sums(self, lessons: Sequence[Datum], output: Output, packing: Packing) -> list[mx.array]:
        assert output.scores is not None
        losses, _, reported = self._clipped(lessons, output)
        before, returns = _per_token(lessons, "values"), _per_token(lessons, "returns")
        held = mx.clip(output.scores, before - VALUE_CLIP, before + VALUE_CLIP)
        free_error, held_error = (output.scores - returns).square(), (held - returns).square()
        value_loss = 0.5 * mx.where(held_error > free_error, held_error, free_error).sum()
        if self.beta:
            reported.append(divergence(-output.losses, _per_token(lessons, "reference")).sum())
        return [losses.sum() + VALUE_WEIGHT * value_loss, *reported, value_loss]


def _per_token(lessons: Sequence[Datum], name: str) -> mx.array:
    columns = [attempt.per_token[name] for lesson in lessons for attempt in lesson.attempts]
    return mx.array(np.concatenate(columns).astype(np.float32))
