"""The one place where the loss is put together: an objective, plus any terms of the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ...data.collate import Batch
from ...inference.engine import Output
from .objective import Datum, Objective
from .terms import Terms


@dataclass(frozen=True)
class Loss:
    objective: Objective
    terms: Terms

    @property
    def names(self) -> list[str]:
        """Of the sums. The first is minimized, and the others are only reported."""
        return [*self.objective.names, *(f"{name}_loss" for name in self.terms)]

    def counts(self, lessons: Sequence[Datum]) -> list[int]:
        """What each sum is divided by. These need no network, so all ranks agree on them without a message."""
        examples = [lesson.example for lesson in lessons]
        count = sum(self.objective.count(example) for example in examples)
        return [count] * len(self.objective.names) + self.terms.counts(examples)

    def sums(self, lessons: Sequence[Datum], batch: Batch, output: Output, counts: Sequence[int]) -> mx.array:
        """Over one micro-batch. `counts` are those of the whole update."""
        loss, *reported = self.objective.sums(lessons, output, batch.packing)
        term_sums = self.terms.sums([lesson.example for lesson in lessons], batch, output.hidden, output.features)
        term_counts = counts[len(self.objective.names) :]
        for term, total, count in zip(self.terms.values(), term_sums, term_counts):
            loss += total * (term.loss_weight * counts[0] / max(count, 1))  # the learner divides by counts[0]
        return mx.stack([loss, *reported, *term_sums])
