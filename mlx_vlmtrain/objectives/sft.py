"""Supervised fine-tuning makes each token of the given answers more likely.

    loss = the mean, over the update's target tokens, of -log p(token | the pictures and the tokens before it)

The cross-entropy is `Output.losses` in models/head.py. This returns its sum, and `Learner.apply` divides.

Liu et al. (2023), "Visual Instruction Tuning", arXiv:2304.08485.
"""

from collections.abc import Sequence

import mlx.core as mx

from ..models.head import Output
from .base import Datum, Objective


class SFTLoss(Objective):
    is_supervised = True
    settings = ("metric_for_best_model",)

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        return [output.losses.sum()]


OBJECTIVE = SFTLoss
