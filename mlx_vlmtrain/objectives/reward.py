"""A reward model learns to give the chosen answer a higher score than the rejected one, by the Bradley-Terry model.

    score(answer) = a linear head on the hidden state after the whole answer
    loss = the mean, over pairs, of -log sigmoid(score(chosen) - score(rejected))
                                    + 0.001 * |score(chosen) + score(rejected)|

Ouyang et al. (2022), "Training language models to follow instructions with human feedback", arXiv:2203.02155.
"""

from collections.abc import Sequence

import mlx.core as mx

from ..models.head import Output
from .base import Datum, PairwiseObjective, sigmoid_loss

CENTRING = 0.001  # the first term cannot tell scores from the same plus a constant, so the second keeps them near 0


class BradleyTerryLoss(PairwiseObjective):
    trains_reward_model = True
    learning_rates = (1e-4, 1e-5)

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        scores = output.scores.reshape(-1, 2)  # each sequence has one target, after its whole answer
        # Each pair is centred. To centre the batch's mean would make the loss depend on how an update is split.
        return self.sums_of(sigmoid_loss(scores) + CENTRING * scores.sum(axis=1).abs(), scores)


OBJECTIVE = BradleyTerryLoss
