"""Rewrites tables with a column of 0 and 1 for each class, such as Roboflow's `_classes.csv`, into an answer column."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...errors import RowError
from ...unused_inputs import is_bookkeeping
from ..columns import Columns
from ..kinds import is_image
from ..media_finder import names_pictures
from ..source import Reading, Record, Table
from ..splits import SPLIT_COLUMNS
from ..values import native
from .data_file import RowFormat

_MARKS = dict.fromkeys(("1", "1.0", "true"), True) | dict.fromkeys(("0", "0.0", "false", ""), False)


def _fits(row: Mapping[str, Any], reading: Reading) -> bool:
    names = _classes(row, reading)
    marks = [_mark(row[name]) for name in names]
    return len(names) > 1 and None not in marks and any(marks) and not reading.options.named_column("answer")


def _rewrite(found: Iterable[Record], table: Table, reading: Reading) -> Iterator[Record]:
    lines = list(found)
    rows = [row for _, row in lines if isinstance(row, Mapping)]
    names = next(_classes(row, reading) for row in rows if _fits(row, reading))
    if 2 * sum(all(_mark(row.get(name)) is not None for name in names) for row in rows) <= len(rows):
        yield from lines  # numbers, of which a few happen to be 0 and 1
        return
    reading.note(f"a column for each of {len(names)} classes")
    for where, row in lines:
        yield where, _labelled(row, names, reading) if isinstance(row, Mapping) else row


def _classes(row: Mapping[str, Any], reading: Reading) -> list[str]:
    """Returns every column but the picture, the split and bookkeeping, if there is no question or answer."""
    names = [name for name in row if isinstance(name, str) and not reading.unused_inputs.is_ignored(name)]
    columns = Columns(names, reading.options.columns, {})
    if any(map(columns.candidates, ("question", "answer", "messages", "chosen"))):
        return []
    unmarked = [name for name in names if _mark(row[name]) is None]
    pictures = [name for name in unmarked if names_pictures(name) or is_image(row[name])]
    pictures += [*columns.candidates("image"), *columns.candidates("video"), *columns.called("id")]
    known = (*pictures, *columns.called(*SPLIT_COLUMNS, "is_valid", "is_val", "is_test", "is_train"))
    return [name for name in names if name not in known and not is_bookkeeping("column", name)] if pictures else []


def _mark(cell: Any) -> bool | None:
    cell = native(cell)
    return _MARKS.get(str(cell).strip().lower()) if isinstance(cell, str | int | float) else None if cell else False


def _labelled(row: Mapping[str, Any], names: list[str], reading: Reading) -> dict[str, Any] | RowError:
    marks = {name: _mark(row.get(name)) for name in names}
    odd = next((name for name, mark in marks.items() if mark is None), None)
    if odd and not reading.options.unanswered:
        return RowError("no answer", f"{odd!r} is {str(row[odd])[:40]!r}, where other rows have 0 or 1", "correct it")
    label = ", ".join(name.strip() for name, mark in marks.items() if mark and name != "Unlabeled")  # Roboflow's word
    if not label and reading.options.needs_answers:
        return RowError("no answer", "no class has a 1", "mark its class, or remove the row")
    return {name: cell for name, cell in row.items() if name not in names} | {"answer": label}


FORMAT = RowFormat(_fits, _rewrite)
