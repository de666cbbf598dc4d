"""Defines what every kind of reward is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...data.example import Example
from ...data.tokens import final_answer


class TrainerState(NamedTuple):
    """Says how far the run is, under the names of TRL's `trainer_state`."""

    global_step: int
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class Answers:
    """Holds the sampled answers to one prompt."""

    example: Example  # the row, whose last turn is its reference, if it has one
    texts: Sequence[str]  # each begins with the mark of reasoning, if the prompt ended with it
    tokens: Sequence[Sequence[int]]  # only those that were sampled
    trainer_state: TrainerState
    # What users' functions log: numbers for the curves, and a value for each answer.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def replies(self) -> list[str]:
        """Returns the texts without their reasoning."""
        return [final_answer(text) for text in self.texts]


class RewardError(Exception):
    """A user's function failed. The message names it and the row, and lacks only what to do next."""


class Reward(Protocol):
    name: str

    def __call__(self, answers: Answers) -> Sequence[float | None]:
        """Returns a score for each answer, or None where this reward does not apply."""
