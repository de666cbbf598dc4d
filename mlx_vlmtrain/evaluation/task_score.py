"""Gives one score to a model's answers while it trains, so that checkpoints and trials can be compared.

Validation loss often rises while the answers still get better, since the model grows surer of the few that it gets
wrong. So the answers are generated and scored, as `evaluate` will score them.
"""

import copy
from collections.abc import Sequence

import numpy as np

from ..data.batch_sampler import linked
from ..data.example import Example
from ..data.example_builder import ExampleBuilder
from ..data.grounding import read_boxes
from ..data.tokens import references_of
from ..inference.constraints import OutputConstraint
from ..inference.engine import Engine
from ..inference.generator import Generator
from ..inference.planning import InferencePlan
from ..metrics.answers import Ratio, main_metric, score_answer
from ..metrics.boxes import score_boxes
from ..models.network import Network
from ..preprocessing.digests import files_of
from .answer_store import OpenStore, in_memory
from .cached_generator import CachedGenerator, Work
from .scoring import question_of, room_for_answers

MOST_LONG_SHARE = 0.1


def metric_of(examples: Sequence[Example]) -> str:
    """Names the main metric of these rows."""
    rows = [example.conversation for example in examples]
    return main_metric([references_of(row)[0] for row in rows], any(row.answer_is_boxes and row.labels for row in rows))


def can_score(examples: Sequence[Example]) -> bool:
    """Tells whether the rows' answers can be judged right or wrong. A caption can be put well in many ways."""
    long = sum(metric_of([example]) == "cer" for example in examples)
    return bool(examples) and long <= MOST_LONG_SHARE * len(examples)


class TaskScorer:
    """Scores each row by the metric that suits its own answer, so that a mix of tasks has one score too."""

    def __init__(
        self,
        examples: Sequence[Example],
        builder: ExampleBuilder,
        max_memory_gb: float | None,
        constraint: OutputConstraint | None = None,
    ) -> None:
        self.examples, self.groups = examples, linked([files_of(example) for example in examples])
        self._generator = Generator(
            builder, constraint or OutputConstraint(), room_for_answers(examples), max_memory_gb
        )
        self.questions = [question_of(example, self._generator) for example in examples]
        self._open_store: OpenStore = in_memory

    def storing(self, open_store: OpenStore) -> "TaskScorer":
        """Returns a scorer that keeps its answers where the run's report and `evaluate` will find them."""
        scorer = copy.copy(self)
        scorer._open_store = open_store
        return scorer

    def peak(self, network: Network, resident: int) -> int:
        """Returns the bytes at the peak of `scores`, or refuses a row that cannot be answered in the memory limit."""
        generator = self._generator
        plan = InferencePlan(network, generator.example_builder.capacity.context, resident, generator.max_memory_gb)
        plan.sampling_params(self.questions, generator.max_tokens, other_fix="--metric-for-best-model loss")
        return plan.peak

    def scores(self, engine: Engine, indices: Sequence[int]) -> np.ndarray:
        """Returns each row's part and whole as (rows, 2), with zeros outside `indices`. Higher is better."""
        table = np.zeros((len(self.examples), 2))
        with self._open_store() as store:
            cached = CachedGenerator(self._generator, store)
            cached.compute(engine, Work(cached.unanswered([self.questions[index] for index in indices]), []))
        for index in indices:
            table[index] = self._score(self.examples[index], cached.answer(self.questions[index]).text)
        return table

    def losses(self, engine: Engine, indices: Sequence[int]) -> np.ndarray:
        """Returns each row's summed loss and its targets, in the form of `scores`."""
        table, examples = np.zeros((len(self.examples), 2)), [self.examples[index] for index in indices]
        for index, sequences in zip(indices, self._generator.log_probabilities(engine, examples) if indices else ()):
            table[index] = -np.concatenate(sequences).sum(), self.examples[index].targets
        return table

    def by_group(self, table: np.ndarray) -> np.ndarray:
        """Adds up the rows that share a picture, which are not independent trials, as (groups, 2)."""
        return np.array([table[group].sum(axis=0) for group in self.groups])

    def _score(self, example: Example, answer: str) -> Ratio:
        row = example.conversation
        if row.annotation and row.answer_is_boxes:
            found = read_boxes(answer, example.images[0], self._generator.example_builder.image_processor)
            return score_boxes(found, row.annotation)["f1"]
        name = metric_of([example])
        part, whole = score_answer(answer, references_of(row), {})[name]
        return (max(1 - part / whole, 0), 1) if name == "cer" else (part, whole)
