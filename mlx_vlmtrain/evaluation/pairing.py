"""Two runs on the same rows: which rows are fair to both, and how far their scores differ."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..adapters.adapter_file import ASKING_SETTINGS
from ..data.digests import data_digest
from ..data.example import Example
from ..errors import InputError
from ..loader import LoadedModel, ModelSpec, load_model
from ..measures.answers import DEVIATIONS_95, FIELD, RESAMPLES, SHARES_OF_ROWS
from ..runs.adapters import run_of
from ..runs.identity import differences
from ..system.console import counted, warn
from .held_out import HeldOut, held_out, read_again, recorded_run, with_sampling_settings
from .scores import Prediction
from .scoring import Scoring, answered, predictions_of, room_for_answers


@dataclass(frozen=True)
class Pair:
    """The run that is being judged, and then the one that it is held against."""

    specs: tuple[ModelSpec, ModelSpec]
    rows: tuple[HeldOut, HeldOut]  # the same ones, as each model is to see them
    caveats: list[str]

    @property
    def names(self) -> list[str]:
        return [_name(spec) for spec in self.specs]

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


class Difference(NamedTuple):
    first: float
    second: float
    interval: tuple[float, float]  # of the first less the second, at 95%


def pair_up(first: ModelSpec, second: ModelSpec, data: Any, settings: Mapping[str, Any]) -> Pair:
    """On `data`, or else on the rows that the first held out. Each is asked with its own prompt and image budget."""
    second.require_answers()
    own = held_out(first, data, settings)
    own = replace(own, examples=answered(own.examples))
    asking = {"prompt": second.record.prompt or first.record.prompt, "system": second.record.usual_system}
    if data is None:
        splits, config = read_again(recorded_run(first)[1], second, {**asking, **settings})
        other = HeldOut([*splits.train, *splits.validation], splits.files, config)
    else:
        reading = {name: getattr(first.record, name) for name in ASKING_SETTINGS} | asking
        other = held_out(second.with_settings(**reading), data, with_sampling_settings(settings, first))
    others = _by_row(other.examples)
    pairs = [(example, others[key]) for key, example in _by_row(own.examples).items() if key in others]
    caveats = []
    if len(pairs) < len(own.examples):
        caveats.append(
            f"Left out {counted(len(own.examples) - len(pairs), 'row')} that {_name(second)} cannot fit whole."
        )
    for spec in (first, second):
        seen = _trained_on(spec, caveats)
        fair = [pair for pair in pairs if seen.isdisjoint(_contents(pair[0]))]
        if pairs and not fair:
            raise InputError(
                f"{_name(spec)} trained on all of these rows, so they would flatter it. "
                "Give --data some rows that neither run has seen."
            )
        if len(fair) < len(pairs):
            caveats.append(f"Left out {counted(len(pairs) - len(fair), 'row')} that {_name(spec)} trained on.")
        pairs = fair
    for caveat in caveats:
        warn(caveat)
    own = replace(own, examples=[pair[0] for pair in pairs])
    other = replace(other, examples=[pair[1] for pair in pairs])
    return Pair((first, second), (own, other), caveats)


def score_both(
    pair: Pair, load_first: Callable[[], LoadedModel], scoring: Scoring
) -> tuple[list[Prediction], list[Prediction]]:
    """One after the other, so that a command never holds two models."""
    limit = scoring.max_tokens or max(
        (room_for_answers(rows.examples) for rows in pair.rows if rows.examples), default=1
    )
    found = []
    for rows, load in zip(pair.rows, (load_first, lambda: load_model(pair.specs[1]))):
        found.append(predictions_of(load(), rows.examples, rows.config, replace(scoring, max_tokens=limit), ["tuned"]))
        mx.clear_cache()
    return found[0], found[1]


def paired_differences(first: Sequence[Prediction], second: Sequence[Prediction]) -> dict[str, Difference]:
    """Both are resampled by the same rows, so a row that is hard for both adds nothing to the interval."""
    pairs = [(one.scores["tuned"], other.scores["tuned"]) for one, other in zip(first, second)]
    names = [name for name in dict.fromkeys(name for one, _ in pairs for name in one) if not name.startswith(FIELD)]
    found = {}
    for name in names:
        ratios = np.array([(one[name], other[name]) for one, other in pairs if name in one and name in other], float)
        if not len(ratios) or (name == "loss" and (ratios[:, 0, 1] != ratios[:, 1, 1]).any()):
            continue  # losses over other tokens are in other units
        interval = _for_shares(ratios[:, :, 0]) if name in SHARES_OF_ROWS else _resampled(ratios)
        one, other = _totals(ratios).tolist()
        found[name] = Difference(one, other, interval)
    return found


def _totals(ratios: np.ndarray) -> np.ndarray:
    """(rows, run, part and whole) to one value for each run."""
    parts, wholes = ratios.sum(axis=0).T
    return parts / np.where(wholes, wholes, 1)


def _resampled(ratios: np.ndarray) -> tuple[float, float]:
    random = np.random.default_rng(0)
    totals = np.array([_totals(ratios[random.integers(len(ratios), size=len(ratios))]) for _ in range(RESAMPLES)])
    low, high = np.percentile(totals[:, 0] - totals[:, 1], [2.5, 97.5])
    return float(low), float(high)


def _for_shares(right: np.ndarray) -> tuple[float, float]:
    """Bonett and Price's interval. Unlike a bootstrap, it keeps a width where the runs agree on every row."""
    gained, lost = ((int((sign * (right[:, 0] - right[:, 1]) > 0).sum()) + 1) / (len(right) + 2) for sign in (1, -1))
    spread = DEVIATIONS_95 * ((gained + lost - (gained - lost) ** 2) / (len(right) + 2)) ** 0.5
    return max(gained - lost - spread, -1), min(gained - lost + spread, 1)


def _trained_on(spec: ModelSpec, caveats: list[str]) -> set[Hashable]:
    """Adds to `caveats` where that cannot be known."""
    doubt = f"{_name(spec)} may have trained on some of these rows, which would flatter it"
    try:
        _, record = recorded_run(spec)
        splits, config = read_again(record, spec, {})
    except InputError:
        caveats.append(f"{doubt}: its training data cannot be read again.")
        return set()
    if data_digest(splits.train, config) != (record.identity or {})["training data"]:
        caveats.append(f"{doubt}: its data has changed since.")
    elif config.adapter_path:
        caveats.append(f"{doubt}: it started from another adapter.")
    return {content for example in splits.train for content in _contents(example)}


def _contents(example: Example) -> list[Hashable]:
    """Another question about a picture that was trained on is not held out either."""
    asked = tuple(turn.text for turn in example.conversation.turns if turn.role == "user")
    return [image.info.digest for image in example.images] or [asked]


def _by_row(examples: Sequence[Example]) -> dict[Hashable, Example]:
    """By what does not depend on the model. One place may hold several rows, as a picture's JSON file does."""
    found: dict[Hashable, Example] = {}
    seen: Counter[Hashable] = Counter()
    for example in examples:
        row = example.conversation
        answers = tuple("" if row.annotation else turn.text for turn in row.turns if turn.is_target)
        key = row.where, answers, *(image.info.digest for image in example.images)
        seen[key] += 1
        found[key, seen[key]] = example
    return found


def _name(spec: ModelSpec) -> str:
    return str(spec.adapter.folder) if spec.adapter else "this model"
