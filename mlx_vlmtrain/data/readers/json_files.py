"""JSON and JSONL, told apart by content and read a row at a time."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from ...errors import InputError, RowError
from .. import limits
from .coco import coco_records, is_coco, load_large
from .columns import KNOWN, listed, plain
from .source import ReadOptions, Record, Table
from .textfiles import bounded_lines, check_decoded, open_text, row_too_long
from .values import JsonParser, broken_json

_CHUNK = 1 << 18
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def json_table(path: Path, name: str, options: ReadOptions) -> Table:
    notes: list[str] = []
    return Table(_records(path, name, options, notes), path.parent, notes)


def _records(path: Path, name: str, options: ReadOptions, notes: list[str]) -> Iterator[Record]:
    with open_text(path, notes) as file:
        start = file.read(_CHUNK)
        if coco := load_large(file, start, path):
            yield from coco_records(coco, path, name, options, notes)
            return
        by_line = _has_a_row_a_line(start, path)
        file.seek(0)
        records = _lines(file, name) if by_line else _Stream(file, name).records()
        first = list(itertools.islice(records, 2))
        if len(first) == 1 and is_coco(first[0][1]):
            yield from coco_records(cast(Any, first[0][1]), path, name, options, notes)
        elif len(first) == 1 and isinstance(first[0][1], dict):
            yield from _document(first[0], name, options, notes)
        else:
            yield from itertools.chain(first, records)


def _has_a_row_a_line(start: str, path: Path) -> bool:
    lines = [line.rstrip() for line in start.split("\n") if line.strip()][:20]
    if not lines:
        return True
    if lines[0].lstrip().startswith("["):  # an array, unless it is one bad row among objects
        return lines[0].endswith("]") and len(lines) > 1 and lines[1].startswith("{")
    if len(lines) == 1:
        return not lines[0].lstrip().startswith("{") or path.suffix.lower() != ".json"
    whole = [line.startswith("{") and line.endswith(("}", "},")) for line in (lines[0].lstrip(), *lines[1:])]
    return any(whole) or not (lines[0].lstrip().startswith("{") and lines[1].lstrip().startswith('"'))


def _lines(file: TextIO, name: str) -> Iterator[Record]:
    parser = JsonParser()
    for number, line in enumerate(bounded_lines(file, name), 1):
        if line := line.strip("\ufeff\x1a\n"):  # joined files have a BOM in the middle
            if line.isspace():
                continue
            try:
                check_decoded(line)
                row = parser.parse(line)
            except RowError as error:
                row = error
            yield f"{name}:{number}", row


class _Stream:
    """The elements of an array, or objects that follow each other, over any number of lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._column = 0  # of self._at, from 0
        self._ahead = io.StringIO()  # what was read past the end of a large row
        self._parser = JsonParser()

    def records(self) -> Iterator[Record]:
        in_array, count, last_line = False, 0, 0
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
                continue
            count += 1
            # In a file without line breaks, the line alone would not say which row.
            where = f"{self._name}:{self._line}" + (f" (row {count})" if self._line == last_line else "")
            last_line = self._line
            yield where, self._value()
        if in_array:
            raise InputError(f"{self._name}:{self._line}: the file ends inside its list. Fix: save or copy it again.")

    def _next_mark(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        """After broken syntax nothing says where the next row starts, so that ends the reading."""
        while True:
            try:
                value, end = self._parser.parse_at(self._text, self._at)
                if end < len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    self._advance(error.pos)
                    raise InputError(f"{self._name}:{self._line}: {broken_json(error, self._column + 1)}") from None
            except RowError as error:
                raise InputError(f"{self._name}:{self._line}: {error}") from None
        try:
            check_decoded(self._text[self._at : end])
        except RowError as error:
            value = error
        self._advance(end)
        if len(self._text) - end > 2 * _CHUNK:  # the parser measures all the text that it is given, for each row
            self._ahead = io.StringIO(self._text[end:] + self._ahead.read())
            self._text, self._at = "", 0
        return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        last_break = self._text.rfind("\n", self._at, to)
        self._column = self._column + to - self._at if last_break < 0 else to - last_break - 1
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > limits.MAX_ROW_CHARS:
            raise InputError(f"{self._name}:{self._line}: {row_too_long()}")
        size = max(_CHUNK, min(held, limits.MAX_ROW_CHARS + 1 - held))
        more = self._ahead.read(size) or self._file.read(size)
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _document(record: Record, name: str, options: ReadOptions, notes: list[str]) -> Iterator[Record]:
    """A file that is one object: a single row, or a wrapper around the rows."""
    document: Any = record[1]
    known = KNOWN | {plain(column) for column in options.columns.values()}
    columns = [key for key in document if plain(key) in known]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    wrapped = [key for key in lists if key not in columns and any(plain(inner) in known for inner in document[key][0])]
    cells = list(document.values())
    rows: Any
    if wrapped and len(columns) < 2 and not set(lists) & set(columns):
        if len(wrapped) > 1:
            raise InputError(f"{name} holds several lists of rows: {listed(wrapped)}. Fix: save each in its own file.")
        notes.append(f"rows under {wrapped[0]!r}")
        rows = document[wrapped[0]]
    elif cells and all(isinstance(cell, dict) for cell in cells) and not columns:  # rows by their ids
        rows = cells
    elif len(cells) > 1 and all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
        rows = [{column: cell[index] for column, cell in document.items()} for index in cells[0]]  # pandas' to_json()
    else:
        yield record
        return
    for number, row in enumerate(rows, 1):
        yield f"{name} row {number}", row
