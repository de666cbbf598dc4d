"""Direct preference optimization raises the chosen answer over the rejected one, relative to a frozen reference.

    reward(answer) = beta * (log p(answer) - log p_reference(answer))
    loss = the mean, over pairs, of -log sigmoid(reward(chosen) - reward(rejected))

Rafailov et al. (2023), "Direct Preference Optimization: Your Language Model is Secretly a Reward Model",
arXiv:2305.18290.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..models.head import Output
from .base import Datum, PairwiseObjective, pair_logprobs, sigmoid_loss


class DPOLoss(PairwiseObjective):
    needs_reference = True
    learning_rates = (5e-5, 2e-6)  # no term holds the chosen answer up, so steps are small
    settings = ("beta", "reference_model")

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        ref_logprobs = mx.array(np.array([datum.ref_logprobs for datum in datums]))  # (pairs, 2)
        rewards = self.beta * (pair_logprobs(output) - ref_logprobs)
        return self.sums_of(sigmoid_loss(rewards), rewards)


OBJECTIVE = DPOLoss
