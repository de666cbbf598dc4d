"""Reads data as people have it into conversations. Readers open no images and know no models.

A format (formats/) turns bytes into records, and a layout (layouts/) turns a record into a conversation.
"""

import os
from pathlib import Path
from typing import Any

from ...errors import InputError, RowError
from .collect import collect
from .folders import folder_splits
from .formats import file_table
from .formats.in_memory import object_splits
from .hub import fetch_dataset, is_hub_id
from .source import Reading, ReadOptions, Source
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
    finding = Reading(options)
    try:
        splits = _path_splits(data, finding, validation) if is_path else object_splits(data)
        if not splits:
            raise InputError(f"{name} has no rows. Fix: give data with at least one example.")
        chosen, held_out = choose_splits(name, splits, options.split, validation)
        source = _read_split(name, splits, chosen, finding)
        source.validation = _read_split(name, splits, held_out, finding) if held_out else None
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
    try:
        "text".encode(options.encoding or "utf-8")  # codecs.lookup would also accept base64 and zip
    except (LookupError, ValueError):
        fix = "give a name that Python knows, such as utf-8, cp1252 or shift_jis"
        raise InputError(f"--encoding {options.encoding} is not a text encoding. Fix: {fix}.") from None


def _read_split(name: str, splits: Splits, split: str, finding: Reading) -> Source:
    reading = Reading(finding.options, list(finding.files), set(finding.used_options))
    return collect(name if split == WHOLE else f"{name} ({split})", splits[split](reading), reading)


def _path_splits(data: str | os.PathLike[str], finding: Reading, validation: bool) -> Splits:
    name = os.fsdecode(data)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return folder_splits(path, finding, name)
    if name and os.path.exists(path):
        if finding.options.subset and not validation:
            raise InputError(f"{name} is one file, and has no subsets. Fix: leave out --hf-dataset-config.")
        return {WHOLE: lambda reading: [file_table(path, path.name, reading)]}
    if isinstance(data, str) and is_hub_id(name):
        return folder_splits(fetch_dataset(name, finding.options, validation), finding, name)
    raise InputError(f"{name!r} does not exist. Fix: give a data file, a folder, or a hub dataset as owner/name.")
