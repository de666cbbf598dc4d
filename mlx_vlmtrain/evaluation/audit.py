"""Find the rows whose answers are most likely to be wrong.

An adapter learns what most rows agree on long before it learns a row that contradicts them. So a wrong answer holds a
token that the tuned model still finds very unlikely.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..data.conversation import Conversation
from ..loader import LoadedModel, ModelSpec
from .held_out import HeldOut, held_out, read_again, recorded_run
from .scores import Prediction
from .scoring import EvalOptions, answered, predictions_of


def audited_rows(spec: ModelSpec, data: Any, settings: Mapping[str, Any]) -> HeldOut:
    """The training rows of `data`, or else of the adapter's run, with any corrections that were made since."""
    spec.require_answers()
    if data is not None:
        return held_out(spec, data, settings, validation=False)
    splits, config = read_again(recorded_run(spec)[1], spec, settings)
    return HeldOut(splits.train, splits.files, config)


def suspects(model: LoadedModel, rows: HeldOut, max_tokens: int | None) -> list[tuple[Prediction, Conversation]]:
    """One for each answer, the most suspect first."""
    # Only their conversations differ. Scoring renders them again.
    examples = [replace(whole, conversation=row) for whole in rows.examples for row in whole.conversation.each_answer()]
    examples = answered(examples)
    found = predictions_of(model, examples, rows.config, EvalOptions(max_tokens=max_tokens), ["tuned"])
    pairs = zip(found, (example.conversation for example in examples), strict=True)
    return sorted(pairs, key=lambda pair: pair[0].max_nll["tuned"], reverse=True)
