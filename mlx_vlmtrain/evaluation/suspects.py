"""Ranks rows by how likely their answers are to be wrong.

An adapter learns what most rows agree on more strongly than a row that contradicts them. So a wrong answer holds a
token that the tuned model finds very unlikely. Many epochs teach it that row by heart too, but that is the first thing
that it loses when it is weakened.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ..adapters.tuning import adapters, scaled_adapters
from ..config import TrainConfig
from ..data.conversation import Conversation
from ..data.example import Example
from ..loader import LoadedModel
from ..system.console import say
from .held_out import HeldOut
from .scores import Prediction
from .scoring import EvalOptions, answered, predictions_of

STRENGTHS = (0.7, 0.5)  # factors on the adapters' scale
SAMPLED_ROWS, KEPT_SHARE = 48, 2 / 3


def suspects(model: LoadedModel, rows: HeldOut, max_tokens: int | None) -> list[tuple[Prediction, Conversation]]:
    """Returns a prediction for each answer of the rows, the most likely to be mislabelled first."""
    # Only their conversations differ. Scoring renders them again.
    examples = [replace(whole, conversation=row) for whole in rows.examples for row in whole.conversation.each_answer()]
    examples = answered(examples)
    strength = weakest_strength(model, examples, rows.config)
    if strength < 1:
        say(f"Auditing with the adapter at {strength:.0%} of its strength, to undo what it has learned by heart.")
    with scaled_adapters(model.engine.network, strength):
        found = predictions_of(model, examples, rows.config, EvalOptions(max_tokens=max_tokens), ["tuned"])
    pairs = zip(found, (example.conversation for example in examples), strict=True)
    return sorted(pairs, key=lambda pair: pair[0].max_nll["tuned"], reverse=True)


def weakest_strength(model: LoadedModel, examples: Sequence[Example], config: TrainConfig) -> float:
    """Returns how far the adapters can be scaled down while most answers have every token more likely than not."""
    weakest, sample = 1.0, EvalOptions(max_rows=SAMPLED_ROWS, max_tokens=1)
    for strength in STRENGTHS if adapters(model.engine.network) else ():
        with scaled_adapters(model.engine.network, strength):
            found = predictions_of(model, examples, config, sample, ["tuned"])
        if fmean(row.max_nll["tuned"] < math.log(2) for row in found) < KEPT_SHARE:
            break
        weakest = strength
    return weakest
