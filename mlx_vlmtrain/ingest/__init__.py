"""Reads data as people have it into conversations. Readers open no images and know no models.

A format (formats/) turns bytes into records, and a layout (layouts/) turns a record into a conversation.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from ..data.conversation import BadRow, Conversation, Place
from ..errors import InputError, RowError
from ..system.console import counted
from ..unused_inputs import UnusedInputs
from .archives import is_archive
from .collect import Collected, Result, collect
from .folders import archive_splits, folder_splits
from .formats import file_table, workbooks, yolo
from .formats.in_memory import object_splits
from .hub import fetch_dataset, is_hub_id
from .listing import file_cell
from .source import Reading, ReadOptions, Source, Table
from .splits import WHOLE, Splits, choose_splits, first_of
from .unused_files import name_unused, unlisted_pictures
from .values import check_text

__all__ = ["ReadOptions", "Source", "read", "read_every_row"]

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")  # WebDataset's shard-{000..009}.tar


def read(data: Any, options: ReadOptions = ReadOptions(), *, validation: bool = False) -> Source:  # noqa: B008 (frozen)
    """Reads a file, a folder, a hub id, an iterable of dicts, a `datasets.Dataset` or a `DatasetDict`.

    Faults of single rows are returned in `Source.bad`; a fault of the whole raises InputError.
    With `validation`, data that has splits gives its validation split, or else its test split.
    """
    with _found(data, options, validation) as (name, splits, finding):
        return _read_splits(name, splits, finding, validation)


def read_every_row(data: Any, options: ReadOptions) -> tuple[list[Result], list[Path], list[str]]:
    """Sound and bad rows in their order, the files that were read, and warnings. By default, of all splits."""
    with _found(data, options, validation=False) as (name, splits, finding):
        chosen = [choose_splits(name, splits, options.split, False)[0]] if options.split and len(splits) > 1 else splits
        rows: list[Result] = []
        for split in chosen:
            found = collect(_titled(name, split), splits[split](finding), finding)
            if options.split and len(splits) == 1:
                wanted, _ = choose_splits(name, {*filter(None, found.splits or ())} or splits, options.split, False)
                rows += [row for row, own in zip(found.results, found.splits or repeat(wanted)) if own == wanted]
            else:
                rows += found.results
        if finding.folder and options.unanswered and not options.split:
            rows += _unlisted(name, rows, finding)
        if finding.folder:
            unread = [split for split in splits if split not in chosen]
            name_unused(finding.folder, [*finding.files, *finding.pictures], unread, finding.unused_inputs)
        return rows, finding.files, finding.unused_inputs.warnings()


def _unlisted(name: str, rows: list[Result], finding: Reading) -> list[Result]:
    """Returns rows for the pictures that the folder's table leaves out. They are asked what all its rows ask."""
    assert finding.folder
    asked = {row.turns[-2].text for row in rows if isinstance(row, Conversation)}
    prompt = finding.options.prompt or (asked.pop() if len(asked) == 1 else None)
    paths = unlisted_pictures(finding.folder, finding.pictures, finding.unused_inputs)
    if not (paths and prompt):
        return []
    reading = replace(finding, options=replace(finding.options, prompt=prompt, columns={}))
    table = Table((Place(os.path.relpath(path, finding.folder)), file_cell(path)) for path in paths)
    return collect(name, [table], reading).results


@contextmanager
def _found(data: Any, options: ReadOptions, validation: bool) -> Iterator[tuple[str, Splits, Reading]]:
    """The data's name and its splits. Errors of the disk inside the block are explained too."""
    _check_options(options)
    is_path = isinstance(data, str | os.PathLike)
    name = os.fsdecode(data) if is_path else "the validation data" if validation else "the data"
    finding = Reading(options, UnusedInputs(options.ignore))
    try:
        splits = _path_splits(data, finding, validation) if is_path else object_splits(data)
        if not splits:
            raise InputError(f"{name} has no rows. Fix: give data with at least one example.")
        yield name, splits, finding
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


def _read_splits(name: str, splits: Splits, finding: Reading, validation: bool) -> Source:
    wanted = finding.options.split
    # With one part, --split may be meant for a column.
    chosen, held_out = choose_splits(name, splits, wanted if len(splits) > 1 else None, validation)
    reading = finding.afresh()
    rows = collect(_titled(name, chosen), splits[chosen](reading), reading)
    by_column = Counter(filter(None, rows.splits or ()))
    if len(splits) == 1 and not by_column:
        choose_splits(name, splits, wanted, validation)
    if by_column and (len(splits) == 1 or (first_of("train", by_column) and not held_out and not validation)):
        own, own_held_out = choose_splits(name, by_column, None if wanted in splits else wanted, validation)
        source = _source(_titled(name, own), rows, reading, (own, None))
        source.validation = (
            _source(_titled(name, own_held_out), rows, reading, (own_held_out,)) if own_held_out else None
        )
        for split in by_column.keys() - {own, own_held_out}:
            source.description += f"; {counted(by_column[split], 'row')} of the split {split!r} unused"
    else:
        source = _source(_titled(name, chosen), rows, reading)
    if held_out:
        reading = finding.afresh()
        rows = collect(_titled(name, held_out), splits[held_out](reading), reading)
        source.validation = _source(_titled(name, held_out), rows, reading)
    unread = [split for split in splits if split not in (chosen, held_out)]
    source.description += "".join(f"; the split {split!r} unused" for split in unread if not validation)
    if finding.folder:
        name_unused(finding.folder, [*source.files, *reading.files, *finding.pictures], unread, finding.unused_inputs)
    return source


def _titled(name: str, split: str) -> str:
    return name if split == WHOLE else f"{name} ({split})"


def _source(name: str, rows: Collected, reading: Reading, splits: tuple[str | None, ...] = ()) -> Source:
    """Of the rows that a column puts in `splits`, or else of all."""
    own = [row for row, split in zip(rows.results, rows.splits or ()) if split in splits] if splits else rows.results
    return Source(
        name,
        rows.description,
        [row for row in own if isinstance(row, Conversation)],
        [row for row in own if isinstance(row, BadRow)],
        files=tuple(dict.fromkeys(reading.files)),
        used_options=frozenset(reading.used_options),
        unused_inputs=reading.unused_inputs,
        is_classes=rows.is_classes,
    )


def _path_splits(data: str | os.PathLike[str], finding: Reading, validation: bool) -> Splits:
    name = os.fsdecode(data)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        finding.folder = path
        return folder_splits(path, finding, name)
    if is_archive(path):
        return archive_splits([path], finding)
    if yolo.is_config(path):
        return yolo.config_splits(path, path.parent, finding)
    if name and os.path.exists(path):
        if finding.options.subset and not validation and path.suffix.lower() not in workbooks.SUFFIXES:
            raise InputError(f"{name} is one file, and has no subsets. Fix: leave out --hf-dataset-config.")
        return {WHOLE: lambda reading: [file_table(path, path.name, reading)]}
    if _RANGE.search(name):
        return archive_splits(_numbered_paths(str(path)), finding)
    if isinstance(data, str) and is_hub_id(name):
        finding.repository = fetch_dataset(name, finding.options, validation)
        return folder_splits(finding.repository, finding, name)
    raise InputError(f"{name!r} does not exist. Fix: give a data file, a folder, or a hub dataset as owner/name.")


def _numbered_paths(pattern: str) -> list[Path]:
    before, first, last, after = _RANGE.split(pattern, maxsplit=1)
    paths = []
    for number in range(int(first), int(last) + 1):
        paths.append(Path(f"{before}{number:0{len(first)}}{after}"))
        if not is_archive(paths[-1]):
            raise InputError(f"{paths[-1]} is missing, or is no archive. Fix: correct the range in {pattern}.")
    return paths
