"""Reads data as people have it into conversations. Readers open no images and know no models.

A format (JSON, CSV, Arrow, a folder) makes tables of raw rows; a layout gives their columns a meaning.
"""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import InputError, RowError
from .arrow import dataset_table, iterable_table
from .collect import collect
from .columns import KNOWN, plain
from .files import file_table
from .folders import folder_splits
from .hub import fetch_dataset, is_hub_id
from .source import ReadOptions, Source, Table
from .splits import WHOLE, Splits, choose_splits
from .values import check_text

__all__ = ["ReadOptions", "Source", "read"]


def read(data: Any, options: ReadOptions = ReadOptions(), *, validation: bool = False) -> Source:  # noqa: B008 (frozen)
    """Reads a file, a folder, a hub id, an iterable of dicts, a `datasets.Dataset` or a `DatasetDict`.

    Faults of single rows are returned in `Source.bad`; a fault of the whole raises InputError.
    With `validation`, data that has splits gives its validation split, or else its test split.
    """
    _check_options(options)
    is_path = isinstance(data, str | os.PathLike)
    name = os.fsdecode(data) if is_path else "the validation data" if validation else "the data"
    try:
        splits = _path_splits(data, options, validation) if is_path else _object_splits(data)
        if not splits:
            raise InputError(f"{name} has no rows. Fix: give data with at least one example.")
        chosen, held_out = choose_splits(name, splits, options.split, validation)
        source = _read_split(name, splits, chosen, options)
        source.validation = _read_split(name, splits, held_out, options) if held_out else None
        return source
    except OSError as error:
        if not is_path:  # raised by the caller's own iterator
            raise
        cause = f"{error.filename or name} cannot be read ({error.strerror or error})"
        raise InputError(f"{cause}. Fix: check the path and its permissions.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not valid text ({error}). Fix: save it again, as UTF-8.") from error


def _check_options(options: ReadOptions) -> None:
    for flag, text in (("--prompt", options.prompt), ("--system", options.system)):
        try:
            check_text(text or "")
        except RowError as error:
            raise InputError(f"{flag}: {error}") from None
    if options.image_root and not os.path.isdir(os.path.expanduser(options.image_root)):
        raise InputError(f"--image-root {options.image_root} is not a folder. Fix: give the folder of the images.")


def _read_split(name: str, splits: Splits, split: str, options: ReadOptions) -> Source:
    return collect(name if split == WHOLE else f"{name} ({split})", splits[split](), options)


def _path_splits(data: str | os.PathLike[str], options: ReadOptions, validation: bool) -> Splits:
    name = os.fsdecode(data)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return folder_splits(path, options, name)
    if name and os.path.exists(path):
        if options.subset and not validation:
            raise InputError(f"{name} is one file, and has no subsets. Fix: leave out --hf-dataset-config.")
        return {WHOLE: lambda: [file_table(path, path.name, options)]}
    if isinstance(data, str) and is_hub_id(name):
        folder = fetch_dataset(name, options, validation)
        return folder_splits(folder, options, name)
    raise InputError(f"{name!r} does not exist. Fix: give a data file, a folder, or a hub dataset as owner/name.")


def _object_splits(data: Any) -> Splits:
    if not isinstance(data, Mapping):
        return {WHOLE: partial(_object_tables, data, "")}
    if any(plain(key) in KNOWN for key in data):
        raise InputError("The data is a single dict of columns. Fix: give a list with a dict for each row.")
    return {str(split): partial(_object_tables, rows, f"{split} ") for split, rows in data.items()}


def _object_tables(rows: Any, prefix: str) -> list[Table]:
    # Whoever holds a Dataset or a DataFrame has imported its library already.
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(rows, datasets.Dataset):
        return [dataset_table(rows, prefix)]
    if pandas and isinstance(rows, pandas.DataFrame):
        rows = rows.to_dict("records")
    if isinstance(rows, str | bytes | Mapping) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise InputError(
            f"Data of type {type(rows).__name__} cannot be read. "
            "Fix: give a path, a hub id, a list of dicts or a datasets.Dataset."
        )
    return [iterable_table(rows, prefix)]
