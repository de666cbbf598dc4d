"""What a run is to learn from, in which order and how fast."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..data.batch_sampler import BatchSampler
from ..data.example import Example
from .objectives.reference import Reference
from .schedule import Schedule


@dataclass(frozen=True)
class TrainingData:
    """A row is an index into `train + validation`."""

    train: list[Example]
    validation: list[Example]
    plan: BatchSampler
    schedule: Schedule
    steps: int
    steps_per_eval: int
    reference: Reference | None
    sources: Mapping[str, range] = field(default_factory=dict)  # the part of `validation` that each gave, if several

    @property
    def validation_rows(self) -> range:
        return range(len(self.train), len(self.train) + len(self.validation))
