"""Read and check the training and validation rows."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from ..config import TrainConfig
from ..console import counted, warn
from ..data.conversation import BadRow
from ..data.encode import Encoder
from ..data.example import Example
from ..data.plan import hold_out
from ..data.prepare import count_rows, describe_bad_rows, prepare
from ..data.readers import ReadOptions, read
from ..errors import InputError
from ..files import replacing


@dataclass(frozen=True)
class Splits:
    name: str
    description: str
    train: list[Example]
    validation: list[Example]
    validation_origin: str
    skipped: int
    changes: Counter[str]


def load_splits(data: Any, val_data: Any, encoder: Encoder, config: TrainConfig, cache_dir: Path | None) -> Splits:
    shared: dict[str, Any] = {
        name: getattr(config, name) for name in ("columns", "prompt", "system", "image_root", "subset")
    }
    source = read(data, ReadOptions(**shared, split=config.split))
    val_data = config.val_data if val_data is None else val_data
    if val_data is not None:
        val_source = read(val_data, ReadOptions(**shared), validation=True)
    else:
        val_source = source.validation if config.val_fraction is None else None
    parts = [prepare(item, encoder, cache_dir) for item in (source, val_source) if item is not None]

    bad = [row for part in parts for row in part.bad]
    if bad:
        report = f"{describe_bad_rows(bad)}\nThe whole list is in {_write_report(bad, cache_dir)}"
        if not config.skip_bad_rows or not all(part.examples for part in parts):
            rest = "Correct them, or train on the rest with --skip-bad-rows."
            raise InputError(f"{report}\n{rest if all(part.examples for part in parts) else 'No row is left to use.'}")
        warn(f"{report}\nLeft out {counted(count_rows(bad), 'bad row')}.")
    for part in parts:
        if not part.examples:
            raise InputError(f"{part.name} has no rows. Give at least one row with an answer.")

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
    return Splits(source.name, source.description, train, validation, origin, skipped, changes)


def _write_report(bad: list[BadRow], cache_dir: Path | None) -> Path:
    """Not in the run's folder, which a failed check should not create."""
    text = "".join(f"{row}\n" for row in bad).encode(errors="backslashreplace")
    file = (cache_dir or Path(tempfile.gettempdir())) / f"bad-rows-{xxhash.xxh3_64_hexdigest(text)[:8]}.txt"
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as scratch:
        scratch.write_bytes(text)
    return file
