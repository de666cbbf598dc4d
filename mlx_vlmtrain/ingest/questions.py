"""Reads rows that are only to be answered: pictures, PDFs or clips alone, or any data, with or without answers."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

from PIL import Image

from ..data.conversation import BadRow, Conversation, Place
from ..errors import InputError
from ..unused_inputs import UnusedInputs
from .collect import collect
from .columns import listed
from .discovery import find_splits
from .formats import without_masks
from .kinds import kind_named, split_pages
from .listing import composed, file_cell, files_under, name_unused
from .picture_folders import LIVE_PHOTO_ADVICE, live_clips
from .source import Purpose, Reading, ReadOptions, Table
from .splits import choose_splits, split_title

Row = Conversation | BadRow


def read_questions(data: Any, options: ReadOptions, to_judge: bool = False) -> tuple[list[Row], list[Path], list[str]]:
    """Returns the rows in their order, the files that were read, and warnings.

    Each row ends with a stand-in for its answer. Rows `to_judge` keep their own answers, and a pair keeps both.
    """
    if to_judge:
        options = replace(options, purpose=Purpose.JUDGE, guesses_answer=False)
    else:
        options = replace(options, purpose=Purpose.PREDICT)
    data = list(data) if isinstance(data, Iterator) else data
    is_list = isinstance(data, list | tuple) and all(
        isinstance(item, str | os.PathLike | bytes | Image.Image) for item in data
    )
    warnings: list[str] = []
    items = [found for item in (data if is_list else [data]) for found in _matches(item, warnings)]
    if not items:
        raise InputError("There is nothing to answer. Give --data a folder, some pictures, or a file of rows.")
    rows: list[Row] = []
    files: list[Path] = []
    for are_pictures, group in groupby(items, _is_picture):
        own = list(group)
        for source in [[{"image": picture} for picture in own]] if are_pictures else own:
            found, own_files, own_warnings = _read_every_row(source, options)
            rows += map(_named, found, own) if are_pictures else found
            files += own_files
            warnings += own_warnings
    return rows, files, list(dict.fromkeys(warnings))


def _read_every_row(data: Any, options: ReadOptions) -> tuple[list[Row], list[Path], list[str]]:
    """Returns the sound and bad rows of all splits, or of --split, then the files that were read, and warnings."""
    with find_splits(data, options, validation=False) as (name, splits, search):
        chosen = [choose_splits(name, splits, options.split, False)[0]] if options.split and len(splits) > 1 else splits
        rows: list[Row] = []
        for split in chosen:
            found = collect(split_title(name, split), splits[split](search), search)
            if options.split and len(splits) == 1:
                wanted, _ = choose_splits(name, {*filter(None, found.splits or ())} or splits, options.split, False)
                rows += [row for row, own in zip(found.results, found.splits or repeat(wanted)) if own == wanted]
            else:
                rows += found.results
        if search.folder and options.unanswered and not options.split:
            rows += _unlisted(name, rows, search)
        if search.folder:
            unread = [split for split in splits if split not in chosen]
            name_unused(search.folder, [*search.files, *search.pictures], unread, search.unused_inputs)
        return rows, search.files, search.unused_inputs.warnings()


def _unlisted(name: str, rows: list[Row], search: Reading) -> list[Row]:
    """Returns rows for the pictures that the folder's table leaves out. They are asked what all its rows ask."""
    assert search.folder
    asked = {row.turns[-2].text for row in rows if isinstance(row, Conversation)}
    prompt = search.options.prompt or (asked.pop() if len(asked) == 1 else None)
    paths = _unlisted_pictures(search.folder, search.pictures, search.unused_inputs)
    if not (paths and prompt):
        return []
    reading = replace(search, options=replace(search.options, prompt=prompt, columns={}))
    table = Table((Place(os.path.relpath(path, search.folder)), file_cell(path)) for path in paths)
    return collect(name, [table], reading).results


def _unlisted_pictures(folder: Path, used: Collection[str], unused_inputs: UnusedInputs) -> list[Path]:
    """Returns the folder's other files of the kinds that its rows name."""
    kinds, named = {kind_named(path) for path in used} - {None}, {composed(os.path.abspath(path)) for path in used}
    files = without_masks(files_under(folder, lambda path: not unused_inputs.is_ignored(os.path.relpath(path, folder))))
    named.update(composed(os.path.abspath(path)) for path in live_clips(files))
    return [path for path in files if kind_named(path.suffix) in kinds and composed(os.path.abspath(path)) not in named]


def _matches(item: Any, warnings: list[str]) -> Sequence[Any]:
    """Expands a pattern that the shell has not, into its pictures, PDFs and clips."""
    pattern, pages = split_pages(os.path.expanduser(item) if isinstance(item, str) else "")
    if not glob.has_magic(pattern) or "://" in pattern or os.path.exists(pattern):
        return [item]
    found = sorted(glob.glob(pattern, recursive=True), key=composed)
    if not found:
        raise InputError(f"No file matches {item}. Fix: correct the pattern, or give the folder.")
    live = dict.fromkeys(live_clips([Path(path) for path in found]))
    if live:
        names = listed(path.name for path in live)
        warnings.append(f"Left out: {names}. {LIVE_PHOTO_ADVICE}.")
    return [path + pages for path in found if _is_picture(path) and Path(path) not in live] or found


def _is_picture(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        is_file = kind_named(item) is not None and not os.path.isdir(item)
        return is_file or str(item).startswith(("http://", "https://", "data:"))
    return isinstance(item, bytes | Image.Image)


def _named(row: Row, picture: Any) -> Row:
    is_path = isinstance(picture, str | os.PathLike) and ":" not in str(picture)[:6]
    return replace(row, where=Place(os.fsdecode(picture))) if is_path else row
