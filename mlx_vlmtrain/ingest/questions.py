"""Rows that are only to be answered: pictures, PDFs or clips alone, or any data that trains, even with no answers."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from ..data.conversation import BadRow, Conversation, Place
from ..errors import InputError
from . import read_every_row
from .columns import listed
from .kinds import kind_named, split_pages
from .listing import composed
from .mixed_folders import LIVE_PHOTO_ADVICE, live_clips
from .source import ReadOptions

Row = Conversation | BadRow


def read_questions(data: Any, options: ReadOptions, to_judge: bool = False) -> tuple[list[Row], list[Path], list[str]]:
    """The rows in their order, the files that were read, and warnings. Each row ends with a stand-in for its answer.

    Rows `to_judge` keep their own answers, and a pair keeps both.
    """
    if to_judge:
        options = replace(options, either_kind=True, judged=True, guesses_answer=False)
    else:
        options = replace(options, unanswered=True, only_scored=True)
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
            found, own_files, own_warnings = read_every_row(source, options)
            rows += map(_named, found, own) if are_pictures else found
            files += own_files
            warnings += own_warnings
    return rows, files, list(dict.fromkeys(warnings))


def _matches(item: Any, warnings: list[str]) -> Sequence[Any]:
    """A pattern that the shell has not expanded gives its pictures, PDFs and clips."""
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
