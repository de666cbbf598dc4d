"""Proximal policy optimization measures each sampled token against what a value head expected before it.

    reward_t = -beta * max(log p_old - log p_reference, 0), plus the answer's reward at its last token
    A_t = the sum, over k, of (gamma * lambda)^k * (reward_(t+k) + gamma * V_(t+k+1) - V_(t+k)), then whitened
    r = p(token) / p_old(token)
    loss = the mean, over sampled tokens, of -min(r * A, clip(r) * A) + 0.1 * the value head's clipped squared error / 2

The value head reads the policy's own hidden states. Schulman et al. (2017), "Proximal Policy Optimization Algorithms",
arXiv:1707.06347, with the generalized advantage estimation (GAE) of Schulman et al. (2015), arXiv:1506.02438.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..models.head import Output
from .base import Datum, Gather, Group, PolicyGradientObjective, Rollout, joined, kl_estimate, rollouts_of

VALUE_WEIGHT, VALUE_CLIP = 0.1, 0.2


class PPOLoss(PolicyGradientObjective):
    needs_values = True
    learning_rates = (3e-5, 1e-6)
    default_passes = 2
    settings = (*PolicyGradientObjective.settings, "gamma", "gae_lambda")

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._gamma, self._lambda = config.gamma, config.gae_lambda
        self.metric_names += ("value_loss",)

    def trainable_rollouts(self, group: Group) -> list[Rollout]:
        return [rollout for rollout in group if rollout.reward is not None]

    def set_advantages(self, groups: Sequence[Group], gather: Gather) -> None:
        rollouts = [rollout for group in groups for rollout in self.trainable_rollouts(group)]
        for rollout in rollouts:
            rollout.advantages = self._gae(rollout)
            rollout.returns = rollout.advantages + rollout.values
        own = np.concatenate([[], *(rollout.advantages for rollout in rollouts)])
        count, total, squares = np.sum(gather([len(own), own.sum(), own @ own]), axis=0)
        mean = total / max(count, 1)
        std = np.sqrt(max(squares / max(count, 1) - mean**2, 0) + 1e-8)
        for rollout in rollouts:
            rollout.advantages = (rollout.advantages - mean) / std

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        rollouts = rollouts_of(datums)
        losses, _, logged = self.clipped_loss(rollouts, output)  # (tokens,)
        old_values = joined([rollout.values for rollout in rollouts])
        returns = joined([rollout.returns for rollout in rollouts])
        clipped_values = mx.clip(output.scores, old_values - VALUE_CLIP, old_values + VALUE_CLIP)
        error, clipped_error = (output.scores - returns).square(), (clipped_values - returns).square()
        value_loss = 0.5 * mx.where(clipped_error > error, clipped_error, error).sum()
        if self.beta:
            logged.append(kl_estimate(-output.losses, joined([rollout.ref_logprobs for rollout in rollouts])).sum())
        return [losses.sum() + VALUE_WEIGHT * value_loss, *logged, value_loss]

    def _gae(self, rollout: Rollout) -> np.ndarray:
        """Returns each token's advantage, which is summed from the last token back."""
        values, rewards = rollout.values, np.zeros(len(rollout.values))
        if self.beta:
            rewards = -self.beta * np.maximum(rollout.old_logprobs - rollout.ref_logprobs, 0)
        rewards[-1] += rollout.reward
        td_errors = rewards + self._gamma * np.append(values[1:], 0) - values
        advantages, later = np.zeros(len(values)), 0.0
        for index in reversed(range(len(values))):
            advantages[index] = later = td_errors[index] + self._gamma * self._lambda * later
        return advantages


OBJECTIVE = PPOLoss
