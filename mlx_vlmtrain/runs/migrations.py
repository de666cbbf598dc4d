"""Runs that were stored without `trained_on.json`.

They held out rows by their positions in the data, and a chat template that writes the date gave them the real one.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from ..config import TrainConfig
from ..data.batch_sampler import content_key
from ..data.conversation import Turn
from ..data.example import Example
from ..data.render import Renderer
from ..preprocessing.digests import linked
from ..preprocessing.loading import LoadedData
from ..preprocessing.splits import Splits, assembled
from ..preprocessing.trained_on import TrainedOn
from ..system.own_files import PREDICTIONS_FILE
from .identity import data_identity
from .record import RunRecord

_MOST_HELD_OUT = 200


def divided_by_position(data: LoadedData, config: TrainConfig, earlier: TrainedOn) -> Splits:
    rows = [row for source in data.undivided for row in source.rows]
    sources = [number for number, source in enumerate(data.undivided) for _ in source.rows]
    held = _positions_held([row[-1] for row in rows], sources, config.val_fraction, config.seed)
    return assembled(data, {example for index in held for example in rows[index]}, (), earlier)


def recovered(folder: Path, record: RunRecord, data: LoadedData, config: TrainConfig) -> TrainedOn:
    """Works out what the run in `folder` trained on, from its data as that is now."""
    splits, identity = divided_by_position(data, config, TrainedOn()), record.identity or {}
    digests = [(now, identity[name]) for name, now in data_identity(splits, config).items()]
    scored = _pictures_scored(folder)
    has_as_many_rows = all(now.split()[0] == then.split()[0] for now, then in digests)
    # With answers corrected on both sides, the rows that the report scored show whether the order is the same.
    has_same_scored = bool(scored) and scored <= set(map(_names, splits.validation))
    if has_as_many_rows and (any(now == then for now, then in digests) or has_same_scored):
        return splits.trained_on
    held = {example for example in data.examples if _names(example) in scored}
    return replace(assembled(data, held, (), TrainedOn()).trained_on, is_complete=False)


def keep_day(records: Sequence[RunRecord], renderer: Renderer) -> None:
    """Gives the template the day that one of these runs began on, if its first row shows the template writing one."""
    usual = renderer.template.day
    for record in records:
        sample = "".join(text for text, _ in record.summary.get("sample", ()))
        if written := re.search(r"\d{4}-\d\d-\d\d", sample):
            with suppress(ValueError):
                renderer.template.day = date.fromisoformat(written[0])
            before, day, _ = renderer.prompt([Turn("user", ("?",))]).text.partition(written[0])
            if day and sample[: written.start()].endswith(before):
                return
            renderer.template.day = usual


def _pictures_scored(folder: Path) -> set[tuple[str, ...]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        lines = (folder / PREDICTIONS_FILE).read_bytes().splitlines()
        return {tuple(json.loads(line)["images"]) for line in lines} - {()}
    return set()


def _names(example: Example) -> tuple[str, ...]:
    return tuple(image.source.name for image in example.images)


def _positions_held(examples: Sequence[Example], sources: Sequence[int], fraction: float | None, seed: int) -> set[int]:
    """Takes groups of rows that share an image, in a shuffled order, until each source has given its share."""
    sizes = Counter(sources)
    wanted = {source: _share_of(size, fraction) for source, size in sizes.items()}
    allowed = {source: min(size - 1, max(2 * wanted[source], size // 3)) for source, size in sizes.items()}
    groups = linked([[image.info.digest for image in row.images] or [content_key(row)] for row in examples])
    held: set[int] = set()
    taken: Counter[int] = Counter()
    for position in np.random.default_rng(seed).permutation(len(groups)):
        if all(taken[source] >= wanted[source] for source in sizes):
            break
        own = Counter(sources[row] for row in groups[position])
        is_needed = any(taken[source] < wanted[source] for source in own)
        if is_needed and all(taken[source] + count <= allowed[source] for source, count in own.items()):
            held.update(groups[position])
            taken += own
    return held


def _share_of(rows: int, fraction: float | None) -> int:
    if fraction is None:
        return min(rows // 10, _MOST_HELD_OUT)
    return max(round(rows * fraction), 1) if fraction else 0
