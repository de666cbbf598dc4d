"""What is minimized. An objective returns sums; only the step divides, by a count over the whole update."""

from collections.abc import Sequence

import mlx.core as mx

from ..data.collate import Packing
from ..data.example import Example


class Objective:
    """Supervised tuning: the negative log-likelihood of each target token."""

    names: tuple[str, ...] = ("loss",)  # of the sums; the first is minimized

    def count(self, example: Example) -> int:
        return example.targets

    def sums(self, losses: mx.array, examples: Sequence[Example], packing: Packing) -> list[mx.array]:
        """`losses` holds the negative log-likelihood of each target of the micro-batch."""
        return [losses.sum()]
