"""Reads data, as people have it, into conversations. Nothing here opens an image or knows a model.

    path --discovery.py--> splits --formats/--> tables of records --collect.py, layouts/--> conversations

1. `discovery.find_splits` looks at a file, a folder, an archive, a hub id or a Python object, and returns a function
   for each split. A folder with no table goes to picture_folders.py, and its label files to sidecars.py.
2. Calling a split's function gives `Table`s. A format (`formats.FORMATS`) turns a file into the table's records, each
   of which is a dict of cells with its place in the file.
3. `collect.collect` picks a layout (`layouts.LAYOUTS`) from each record's columns, such as TRL's `messages`, and the
   layout makes a `Conversation` of it. A record that cannot be used becomes a `BadRow`.

`read` does all three for training and scoring, and `questions.read_questions` for rows that are only to be answered.
A new format or layout is one module, and one line in its table.
"""

from collections import Counter
from typing import Any

from ..data.conversation import BadRow, Conversation
from ..system.console import counted
from .collect import Collected, collect
from .discovery import find_splits
from .listing import name_unused
from .source import Purpose, Reading, ReadOptions, RowKind, Source, Used
from .splits import Splits, choose_splits, first_of, split_title

__all__ = ["Purpose", "ReadOptions", "RowKind", "Source", "Used", "read"]


def read(data: Any, options: ReadOptions = ReadOptions(), *, validation: bool = False) -> Source:  # noqa: B008 (frozen)
    """Reads a file, a folder, a hub id, an iterable of dicts, a `datasets.Dataset` or a `DatasetDict`.

    Faults of single rows are returned in `Source.bad`, and a fault of the whole raises InputError. With `validation`,
    data that has splits gives its validation split, or else its test split.
    """
    with find_splits(data, options, validation) as (name, splits, search):
        return _read_splits(name, splits, search, validation)


def _read_splits(name: str, splits: Splits, search: Reading, validation: bool) -> Source:
    """Reads the chosen split and the one that validates it. Splits come from files and folders, or from a column."""
    wanted = search.options.split
    # With one part, --split may be meant for a column.
    chosen, held_out = choose_splits(name, splits, wanted if len(splits) > 1 else None, validation)
    reading = search.fork()
    rows = collect(split_title(name, chosen), splits[chosen](reading), reading)
    by_column = Counter(filter(None, rows.splits or ()))
    if len(splits) == 1 and not by_column:
        choose_splits(name, splits, wanted, validation)
    if by_column and (len(splits) == 1 or (first_of("train", by_column) and not held_out and not validation)):
        own, own_held_out = choose_splits(name, by_column, None if wanted in splits else wanted, validation)
        source = _source(split_title(name, own), rows, reading, (own, None))
        source.validation = (
            _source(split_title(name, own_held_out), rows, reading, (own_held_out,)) if own_held_out else None
        )
        for split in by_column.keys() - {own, own_held_out}:
            source.description += f"; {counted(by_column[split], 'row')} of the split {split!r} unused"
    else:
        source = _source(split_title(name, chosen), rows, reading)
    if held_out:
        reading = search.fork()
        rows = collect(split_title(name, held_out), splits[held_out](reading), reading)
        source.validation = _source(split_title(name, held_out), rows, reading)
    unread = [split for split in splits if split not in (chosen, held_out)]
    source.description += "".join(f"; the split {split!r} unused" for split in unread if not validation)
    if search.folder:
        name_unused(search.folder, [*source.files, *reading.files, *search.pictures], unread, search.unused_inputs)
    return source


def _source(name: str, rows: Collected, reading: Reading, splits: tuple[str | None, ...] = ()) -> Source:
    """Returns a Source of the rows that a column puts in `splits`, or of all rows if none are given."""
    own = [row for row, split in zip(rows.results, rows.splits or ()) if split in splits] if splits else rows.results
    return Source(
        name,
        rows.description,
        [row for row in own if isinstance(row, Conversation)],
        [row for row in own if isinstance(row, BadRow)],
        files=tuple(dict.fromkeys(reading.files)),
        used_options=frozenset(reading.used_options),
        used_roles=frozenset(reading.used_roles),
        unused_inputs=reading.unused_inputs,
        is_classes=rows.is_classes,
    )
