"""Group relative policy optimization measures each sampled answer against the others to the same prompt.

    A = (the answer's reward - the group's mean) / the group's standard deviation
    r = p(token) / p_old(token)
    loss = the mean, over the update's sampled tokens, of -min(r * A, clip(r) * A) + beta * r * KL

Shao et al. (2024), "DeepSeekMath", arXiv:2402.03300. The mean over tokens, and not over answers, and the separate upper
limit of the clip are from Yu et al. (2025), "DAPO", arXiv:2503.14476.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..errors import InputError
from ..models.head import Output
from .base import Datum, Gather, Group, PolicyGradientObjective, Rollout, are_equal, joined, kl_estimate, rollouts_of

STD_FLOOR = 1e-4  # is added to a group's standard deviation


class GRPOLoss(PolicyGradientObjective):
    learning_rates = (1e-5, 1e-6)
    default_beta = 0.0

    def __init__(self, config: TrainConfig) -> None:
        if config.group_size < 2:
            raise InputError("--group-size is 1, but GRPO learns by comparing a prompt's answers. Give 2 or more.")
        super().__init__(config)

    def trainable_rollouts(self, group: Group) -> list[Rollout]:
        return [rollout for rollout, advantage in zip(group, _advantages(group)) if advantage or self.beta]

    def set_advantages(self, groups: Sequence[Group], gather: Gather) -> None:
        for group in groups:
            for rollout, advantage in zip(group, _advantages(group)):
                rollout.advantages = np.full(rollout.sequence.targets, advantage)

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        rollouts = rollouts_of(datums)
        losses, ratios, logged = self.clipped_loss(rollouts, output)  # (tokens,) each
        if not self.beta:
            return [losses.sum(), *logged]
        kl = kl_estimate(-output.losses, joined([rollout.ref_logprobs for rollout in rollouts]))
        # The ratio is 1 in the first pass, but its gradient is not 0: it makes this the gradient of the true KL.
        return [(losses + self.beta * kl * ratios).sum(), *logged, kl.sum()]


def _advantages(group: Group) -> list[float]:
    """Standardizes a group's rewards. An answer that has none gets 0, and so do all if they are equal."""
    rewards = [rollout.reward for rollout in group]
    if are_equal(rewards):
        return [0.0] * len(group)
    known = np.array([reward for reward in rewards if reward is not None])
    mean, std = known.mean(), known.std(ddof=1) + STD_FLOOR
    return [0.0 if reward is None else (reward - mean) / std for reward in rewards]


OBJECTIVE = GRPOLoss
