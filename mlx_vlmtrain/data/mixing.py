"""Reads one source of a run, under the run's settings and its own."""

from dataclasses import replace
from typing import Any

from ..config import PAIR_ALGORITHMS, SAMPLING_ALGORITHMS, TrainConfig, cache_folder, has_own_rewards, needs_references
from ..errors import InputError
from ..sources import DataSource, own_settings
from .readers import ReadOptions, Source, read

_MAY_BE_IDLE = ("prompt", "system", "box_format", "box_frame", "list_answers", "blank_images", "first_option")


def read_options(config: TrainConfig) -> ReadOptions:
    shared = {name: value for name, value in vars(config).items() if name in ReadOptions.__dataclass_fields__}
    sampled = config.algorithm in SAMPLING_ALGORITHMS
    return ReadOptions(
        **shared,
        preferences=config.algorithm in PAIR_ALGORITHMS,
        sampled=sampled,
        only_scored=sampled,
        judged=config.algorithm == "reward",
        guesses_answer=needs_references(config),
        passes_columns=has_own_rewards(config),
        unpack_dir=cache_folder(config),
    )


def read_source(given: DataSource, name: str, options: ReadOptions, is_mixed: bool, validation: bool = False) -> Source:
    """Its `used_options` are those of the run's that it needed."""
    own = {key: value for key, value in own_settings(given).items() if key in ReadOptions.__dataclass_fields__}
    if is_mixed:  # the run's columns and box format are for whichever sources have a use for them
        columns = {**options.trained_columns, **options.columns}
        options = replace(options, columns={}, trained_columns=columns, inherits_box_format="box_format" not in own)
    own_and_shared: dict[str, Any] = {
        "columns": {**options.columns, **given.columns},
        "ignore": (*options.ignore, *given.ignore),
    }
    options = replace(options, **own | own_and_shared)
    try:
        source = read(given.data, options, validation=validation)
        if given.val_data:
            source.validation = read(given.val_data, replace(options, split=None), validation=True)
    except InputError as error:
        if not is_mixed or name in str(error):
            raise
        raise InputError(f"In the source {name}: {error}") from error
    for setting in _MAY_BE_IDLE:
        if own.get(setting) and setting not in source.used_options:
            source.leftovers.remark(f"The {setting} of the source {name} has no effect.")
    for part in filter(None, (source, source.validation)):
        part.used_options = part.used_options.difference(own)
        if is_mixed:
            _name_places(part, name)
    return source


def _name_places(source: Source, name: str) -> None:
    """Two sources may each have a train.jsonl."""
    source.rows = [row if row.where.file == name else replace(row, where=row.where.within(name)) for row in source.rows]
    source.bad = [row if row.where.file == name else replace(row, where=row.where.within(name)) for row in source.bad]
