"""`predict` with a reward model: each row's own answer gets a score, and so does a pair's rejected one."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

from ..data.conversation import BadRow
from ..data.example import Example
from ..data.example_builder import ExampleBuilder
from ..errors import RowError
from ..inference.engine import Engine
from ..ingest.questions import Row
from ..memory.footprint import Footprint
from ..memory.scoring import ROWS_AT_ONCE, ScoringPlan
from ..preprocessing.prepare import Inspect, Inspected
from ..system.console import progress
from ..system.journal import Journal
from ..training.rewards.reward_model import scores_of
from .labelling import Result, describe_row


class Judge:
    def __init__(self, example_builder: ExampleBuilder, max_memory_gb: float | None, inspect: Inspect) -> None:
        self._example_builder, self._max_memory_gb, self._inspect = example_builder, max_memory_gb, inspect

    def results(self, engine: Engine, rows: Sequence[Row], journal: Journal) -> Iterator[Result]:
        with (
            closing(self._inspect(rows)) as inspected,
            progress(total=len(rows), desc="Scoring", unit="row", leave=False) as bar,
        ):
            encoded = ((row, self._encoded(found)) for row, found in zip(rows, inspected))
            while group := list(islice(encoded, ROWS_AT_ONCE)):
                self._score(engine, [item for _, item in group if isinstance(item, Example)], journal)
                for row, item in group:
                    bar.update()
                    yield describe_row(row) | _fields(item, journal)

    def _encoded(self, found: Inspected | BadRow) -> Example | RowError | BadRow:
        if isinstance(found, BadRow):
            return found
        try:
            row, infos = found.sound()
            return self._example_builder.encode(row.last_question(), infos).example
        except RowError as error:
            return error

    def _score(self, engine: Engine, examples: Sequence[Example], journal: Journal) -> None:
        new = [example for example in examples if any(journal.get(item.digest) is None for item in example.sequences)]
        if new:
            plan, sequences = ScoringPlan.now(engine, self._max_memory_gb), [x for item in new for x in item.sequences]
            plan.groups(new)  # which refuses a row that cannot fit
            with plan.enforced():
                scores = scores_of(engine, Footprint(engine.network), plan.room, sequences)
            for sequence, score in zip(sequences, scores):
                journal.put(sequence.digest, [float(f"{score:.6g}")])


def _fields(item: Example | RowError | BadRow, journal: Journal) -> Result:
    if not isinstance(item, Example):
        return {"error": f"{item.cause}. Fix: {item.fix}."}
    row, scores = item.conversation, [journal.get(sequence.digest)[0] for sequence in item.sequences]
    fields = {"answer": row.turns[-1].text, "score": scores[0]}
    return fields | ({"rejected": row.rejected.text, "rejected_score": scores[1]} if row.rejected else {})
