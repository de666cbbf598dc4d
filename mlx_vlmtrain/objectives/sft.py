"""Supervised fine-tuning makes each token of the given answers more likely.

    loss = the mean, over the update's target tokens, of -log p(token | the pictures and the tokens before it)

The cross-entropy is `Output.losses` in models/head.py. This returns its sum, and `Learner.apply` divides.

A few rows of classes are soon fitted, by whichever boundary happens to part them, and then give no more gradient. Label
smoothing asks for a probability just under 1, so the rows of a class go on being drawn together.

Liu et al. (2023), "Visual Instruction Tuning", arXiv:2304.08485.
Müller et al. (2019), "When Does Label Smoothing Help?", arXiv:1906.02629.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..kernels.cross_entropy import cross_entropy
from ..models.head import Output
from .base import Datum, Objective


class SFTLoss(Objective):
    is_supervised = True
    settings = ("metric_for_best_model", "label_smoothing")

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._smoothing = config.label_smoothing

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        if not self._smoothing:
            return [output.losses.sum()]
        # An answer's tokens share the smoothing, so that a long name can be as likely as a short one.
        lengths = np.diff(output.packing.target_offsets)
        shares = mx.array(self._smoothing / np.repeat(lengths, lengths), mx.float32)  # (targets,)
        return [output.map_logits(smoothed_cross_entropy, output.batch.labels, shares).sum()]


def smoothed_cross_entropy(logits: mx.array, labels: mx.array, shares: mx.array) -> mx.array:
    """Has the gradient of a target that spreads each token's share evenly over the vocabulary.

    Its value is the plain cross-entropy, so that losses mean the same in every run and in its report.
    """
    margins = logits[mx.arange(len(labels)), labels] - logits.astype(mx.float32).mean(axis=-1)
    return cross_entropy(logits, labels) + shares * (margins - mx.stop_gradient(margins))


OBJECTIVE = SFTLoss
