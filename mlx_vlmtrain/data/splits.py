"""Read and check the training and validation rows."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from ..config import TrainConfig, cache_folder
from ..errors import InputError
from ..system.console import counted, warn
from ..system.files import replacing
from .conversation import BadRow
from .encode import Encoder
from .example import Example
from .plan import hold_out
from .prepare import Prepared, count_rows, describe_bad_rows, prepare, tell_apart
from .readers import ReadOptions, Source, read


@dataclass(frozen=True)
class Splits:
    name: str
    description: str
    train: list[Example]
    validation: list[Example]
    validation_origin: str
    skipped: int
    changes: Counter[str]
    files: list[Path]  # that were read
    used_options: frozenset[str]


def load_splits(data: Any, val_data: Any, encoder: Encoder, config: TrainConfig, trained_prompt: str | None) -> Splits:
    if val_data is not None and config.val_fraction:
        raise InputError("val_data and val_fraction both choose validation rows. Give one of them.")
    options, cache_dir = replace(read_options(config), trained_prompt=trained_prompt), cache_folder(config)
    source = read(data, options)
    val_data = config.val_data if val_data is None else val_data
    val_source: Source | None
    if val_data is not None:
        val_source = read(val_data, replace(options, split=None), validation=True)
    else:
        val_source = source.validation if config.val_fraction is None else None
    sources = [source, val_source] if val_source else [source]
    parts = [prepare(item, encoder, cache_dir) for item in sources]

    if val_source is not None:
        tell_apart(*parts)
    _report(parts, config.skip_bad_rows, cache_dir)

    train = parts[0].examples
    if val_source is not None:
        validation, origin = parts[1].examples, f"from {parts[1].name}"
    else:
        held = hold_out(train, config.val_fraction, config.seed)
        if config.val_fraction and not held:
            raise InputError(
                f"--val-fraction {config.val_fraction} can hold out no rows of {source.name}: there are too few, or "
                "they share their images. Give --val-data, or --val-fraction 0."
            )
        validation, origin = [train[row] for row in sorted(held)], "held out by image"
        train = [example for row, example in enumerate(train) if row not in held]
    changes = sum((part.changes for part in parts), Counter[str]())
    skipped = sum(count_rows(part.bad) for part in parts)
    files = [file for item in sources for file in item.files]
    used = frozenset(name for item in sources for name in item.used_options)
    return Splits(source.name, source.description, train, validation, origin, skipped, changes, files, used)


def load_held_out(
    data: Any, encoder: Encoder, config: TrainConfig, options: ReadOptions
) -> tuple[list[Example], Sequence[Path]]:
    """Rows that are only to be scored, and their files. Of data with splits, the validation or else the test split."""
    source = read(data, replace(options, only_scored=True), validation=True)
    prepared = prepare(source, encoder, cache_folder(config))
    _report([prepared], config.skip_bad_rows, cache_folder(config))
    if dropped := prepared.changes["dropped_exchanges"]:
        warn(f"Dropped {counted(dropped, 'exchange')} to fit {encoder.max_seq_length} tokens.")
    return prepared.examples, source.files


def read_options(config: TrainConfig) -> ReadOptions:
    shared = {name: value for name, value in vars(config).items() if name in ReadOptions.__dataclass_fields__}
    return ReadOptions(**shared, preferences=config.algorithm != "sft")


def _report(parts: list[Prepared], skip_bad_rows: bool, cache_dir: Path | None) -> None:
    """Stops, or warns if bad rows may be skipped and others remain."""
    bad = [row for part in parts for row in part.bad]
    report = f"{describe_bad_rows(bad)}\n{_save_list(bad, cache_dir)}\n" if bad else ""
    for part in parts:
        if not part.examples:
            raise InputError(f"{report}No row of {part.name} is left to use. Give at least one sound row.")
    if bad and not skip_bad_rows:
        raise InputError(f"{report}Correct them, or train on the rest with --skip-bad-rows.")
    if bad:
        warn(f"{report}Left out {counted(count_rows(bad), 'bad row')}.")


def _save_list(bad: list[BadRow], cache_dir: Path | None) -> str:
    """Says where the list is: not in the run's folder, which a failed check should not create."""
    text = "".join(f"{row}\n" for row in bad).encode(errors="backslashreplace")
    file = (cache_dir or Path(tempfile.gettempdir())) / f"bad-rows-{xxhash.xxh3_64_hexdigest(text)[:8]}.txt"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as scratch:
            scratch.write_bytes(text)
    except OSError as error:  # which must not hide the report
        return f"The whole list cannot be written to {file} ({error.strerror}). Give another --cache-dir."
    return f"The whole list is in {file}"
