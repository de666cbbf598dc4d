"""Odds-ratio preference optimization adds a preference term to SFT on the chosen answer, and needs no reference.

    m(answer) = the mean log-probability of its tokens
    log_odds(answer) = m - log(1 - exp(m))
    loss = the mean, over pairs, of -m(chosen) - beta * log sigmoid(log_odds(chosen) - log_odds(rejected))

Hong, Lee and Thorne (2024), "ORPO: Monolithic Preference Optimization without Reference Model", arXiv:2403.07691.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..models.head import Output
from .base import Datum, PairwiseObjective, pair_logprobs, sigmoid_loss


class ORPOLoss(PairwiseObjective):
    settings = ("beta",)

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        means = pair_logprobs(output) / mx.array(np.diff(output.packing.target_offsets).reshape(-1, 2))  # (pairs, 2)
        log_odds = means - mx.log(-mx.expm1(mx.minimum(means, -1e-7)))  # a certain answer would have infinite odds
        return self.sums_of(self.beta * sigmoid_loss(log_odds) - means[:, 0], self.beta * means)


OBJECTIVE = ORPOLoss
