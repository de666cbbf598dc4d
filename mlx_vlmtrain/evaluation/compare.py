"""Compares two runs: it finds the rows that are fair to both, and has each answer them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..adapters.adapter_file import ASKING_SETTINGS
from ..data.example import Example
from ..loader import LoadedModel, ModelSpec
from ..runs.adapters import run_of
from ..runs.identity import differences
from ..runs.rows import data_of
from ..system.console import counted
from .held_out import HeldOut, held_out, name_of, recorded_run, untrained, with_sampling_settings
from .scores import Prediction
from .scoring import EvalOptions, answered, predictions_of, room_for_answers


@dataclass(frozen=True)
class RunPair:
    """Holds the run that is being judged, then the one that it is compared with, and the rows to score both on."""

    specs: tuple[ModelSpec, ModelSpec]
    rows: tuple[HeldOut, HeldOut]  # the same rows, as each model is to see them
    caveats: list[str]

    @property
    def names(self) -> list[str]:
        return [name_of(spec) for spec in self.specs]

    def inputs(self) -> list[Path]:
        return [path for rows, spec in zip(self.rows, self.specs) for path in rows.inputs(spec)]

    def settings_that_differ(self) -> list[str]:
        runs = [run_of(spec.adapter.folder) if spec.adapter else None for spec in self.specs]
        # A model's name says more than the digest of its weights.
        first, second = (
            {**(run[1].identity or {} if run and all(runs) else {}), "model": spec.pretrained.name}
            for run, spec in zip(runs, self.specs)
        )
        return differences(first, second)


def pair_up(first: ModelSpec, second: ModelSpec, data: Any, settings: Mapping[str, Any]) -> RunPair:
    """Reads `data`, or else the first run's held-out rows, for each model with its own prompt and image budget."""
    second.require_answers()
    own = held_out(first, data, settings)
    own = replace(own, examples=answered(own.examples))
    prompting = {"prompt": second.metadata.prompt or first.metadata.prompt, "system": second.metadata.usual_system}
    if data is None:
        rows, config = data_of(recorded_run(first)[1], second, {**prompting, **settings})
        other = HeldOut(rows.examples, rows.files, config)
    else:
        reading = {name: getattr(first.metadata, name) for name in ASKING_SETTINGS} | prompting
        other = held_out(second.with_settings(**reading), data, with_sampling_settings(settings, first))
    others = _by_row(other.examples)
    paired = {example: others[key] for key, example in _by_row(own.examples).items() if key in others}
    if len(paired) < len(own.examples):
        note = f"Left out {counted(len(own.examples) - len(paired), 'row')} that {name_of(second)} cannot fit whole."
        own = replace(own, examples=list(paired), caveats=[*own.caveats, note])
    own = untrained(own, first, second)
    other = replace(other, examples=[paired[example] for example in own.examples])
    return RunPair((first, second), (own, other), list(own.caveats))


def score_both(
    pair: RunPair, loaders: Sequence[Callable[[], LoadedModel]], options: EvalOptions
) -> tuple[list[Prediction], list[Prediction]]:
    """Scores one model after the other, so that a command never holds both in memory."""
    limit = options.max_tokens or max(
        (room_for_answers(rows.examples) for rows in pair.rows if rows.examples), default=1
    )
    found = []
    for rows, load in zip(pair.rows, loaders):
        found.append(predictions_of(load(), rows.examples, rows.config, replace(options, max_tokens=limit), ["tuned"]))
        mx.clear_cache()
    return found[0], found[1]


def _by_row(examples: Sequence[Example]) -> dict[Hashable, Example]:
    """Indexes examples by what does not depend on the model. One place, such as a JSON file, may hold several."""
    found: dict[Hashable, Example] = {}
    seen: Counter[Hashable] = Counter()
    for example in examples:
        row = example.conversation
        answers = tuple("" if row.annotation else turn.text for turn in row.turns if turn.is_target)
        key = row.where, answers, *(image.info.digest for image in example.images)
        seen[key] += 1
        found[key, seen[key]] = example
    return found
