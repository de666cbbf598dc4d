"""Where an update's lessons come from. The loop asks a teacher for them, and hands them to the learner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..data.batch_sampler import rank_share
from ..data.example import Example
from ..errors import TrainingError
from ..models.tensors import Tensors
from .course import TrainingData
from .learner import Interrupted, Learner
from .objectives.objective import Datum
from .ranks import ProcessGroup


class TeachingError(TrainingError):
    """No lessons could be made. Nothing was applied, so the run's state is still that of its last update."""


@dataclass(frozen=True)
class GlobalBatch:
    rows: Sequence[Example]  # of the whole update, as the data has them
    lessons: Sequence[Datum]
    figures: dict[str, Any]  # for the update's line, with `tokens` and `input_tokens`
    count: int | None = None  # if given, the lessons are this rank's alone, and this divides the sums of all ranks
    uses: int = 1  # optimizer steps
    upcoming: Sequence[Example] = ()
    frozen_seconds: float = 0.0


class BatchSource(ABC):
    """Every rank calls each method in turn. One that returns None or False was interrupted, on some rank."""

    validates_first = False  # before any update, for a curve that starts from the untuned model

    @abstractmethod
    def assign(self, step: int, interrupted: Interrupted) -> GlobalBatch | None: ...

    @abstractmethod
    def validate(self, step: int, interrupted: Interrupted) -> dict[str, Any] | None:
        """Means over the held-out rows. The lowest `loss` is the best."""

    def begin(self, interrupted: Interrupted) -> bool:
        """Before a run's first update."""
        return True

    def state(self) -> Tensors:
        """For checkpoints."""
        return {}

    def restore(self, tensors: Tensors) -> None:  # noqa: B027 (optional)
        """From what `state` gave."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Frees what it loaded."""


class DatasetSource(BatchSource):
    """Teaches the answers that the data has."""

    def __init__(self, course: TrainingData, learner: Learner, ranks: ProcessGroup, config: TrainConfig) -> None:
        self._course, self._learner, self._ranks, self._config = course, learner, ranks, config
        self._examples = [*course.train, *course.validation]
        self._references = np.zeros((len(self._examples), 2), np.float32)

    def assign(self, step: int, interrupted: Interrupted) -> GlobalBatch:
        course = self._course
        lessons = self._lessons(course.plan.update(step), step)
        examples = [lesson.example for lesson in lessons]
        figures = {
            "tokens": sum(example.targets for example in examples),
            "input_tokens": sum(sequence.length for example in examples for sequence in example.sequences),
        }
        upcoming = [course.train[row] for row in course.plan.update(step + 1)] if step < course.steps else []
        return GlobalBatch(examples, lessons, figures, upcoming=upcoming)

    def validate(self, step: int, interrupted: Interrupted) -> dict[str, Any] | None:
        lessons = self._lessons(self._course.validation_rows, step)
        means = self._learner.measure(lessons, interrupted, parts=self._course.sources)
        if means is None or not self._config.fast:
            return means
        frozen = self._learner.measure(lessons, interrupted, as_served=False)
        return frozen and means | {"frozen_prefix_loss": frozen["loss"]}

    def begin(self, interrupted: Interrupted) -> bool:
        course, ranks = self._course, self._ranks
        if course.reference is None:
            return True
        planned = course.plan.rows_within(course.steps)
        own = rank_share(self._examples, [*planned, *course.validation_rows], ranks.rank, ranks.size)
        table = course.reference.log_probabilities(self._learner.engine, own, len(course.train), interrupted)
        self._references = np.array(ranks.sum_tensors({"reference": table})["reference"])
        return not ranks.any(interrupted())

    def state(self) -> Tensors:
        return {"reference": mx.array(self._references)} if self._course.reference else {}

    def restore(self, tensors: Tensors) -> None:
        if self._course.reference:
            self._references = np.array(tensors["reference"])

    def _lessons(self, rows: Sequence[int], step: int) -> list[Datum]:
        return [Datum(self._examples[row], (self._config.seed, step, row), self._references[row]) for row in rows]
