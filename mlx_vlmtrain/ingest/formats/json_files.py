"""Reads JSON and JSONL, which are told apart by content, a row at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system import limits
from ..columns import Columns, listed, plain
from ..kinds import kind_named
from ..source import Record, numbered
from ..values import JsonParser, broken_json, check_value_count
from .data_file import DataFile, FileFormat, check_decoded, check_row_length

_CHUNK = 1 << 18
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def _read(file: DataFile) -> Iterator[Record] | None:
    opening = file.opening(4096)
    is_named = file.path.suffix.lower() in FORMAT.suffixes and ("{" in opening or "[" in opening or not opening.strip())
    return _records(file) if is_named or re.match(r'\s*(\[\s*)?\{\s*"', opening) else None


def _records(file: DataFile) -> Iterator[Record]:
    by_line = _has_a_row_a_line(file.opening(_CHUNK), file.path.suffix.lower())
    with file.text() as text:
        found = _lines(file) if by_line else _Stream(text, file.name).records()
        first = list(itertools.islice(found, 2))
        if len(first) == 1 and isinstance(first[0][1], dict):
            yield from _document(first[0], file)
        else:
            yield from itertools.chain(first, found)


def _has_a_row_a_line(start: str, suffix: str) -> bool:
    lines = [line.rstrip() for line in start.split("\n") if line.strip()][:20]
    if not lines:
        return True
    if lines[0].lstrip().startswith("["):  # an array, unless it is one bad row among objects
        return lines[0].endswith("]") and len(lines) > 1 and lines[1].startswith("{")
    if len(lines) == 1:
        return not lines[0].lstrip().startswith("{") or suffix != ".json"
    whole = [line.startswith("{") and line.endswith(("}", "},")) for line in (lines[0].lstrip(), *lines[1:])]
    return any(whole) or not (lines[0].lstrip().startswith("{") and lines[1].lstrip().startswith('"'))


def _lines(file: DataFile) -> Iterator[Record]:
    parser = JsonParser()
    for where, line in file.lines():
        line = line.strip("\ufeff\x1a\n")  # joined files have a BOM in the middle
        if line.strip():
            try:
                check_decoded(line)
                row = parser.parse(line)
            except RowError as error:
                row = error
            yield where, row


class _Stream:
    """A stream gives the elements of an array, or objects that follow each other, without holding the whole file.

    So the limits on size apply to each row and not to the file, and each row has its line. ijson gives no line numbers,
    refuses NaN and a last comma, and turns half a surrogate pair into "?".
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._column = 0  # of self._at, from 0
        self._parser = JsonParser()

    def records(self) -> Iterator[Record]:
        try:
            yield from self._records()
        except RowError as error:  # after broken syntax, nothing says where the next row starts
            raise InputError(f"{self._name}:{self._line}: {error}") from None

    def _records(self) -> Iterator[Record]:
        in_array, count, last_line = False, 0, 0
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
                continue
            count += 1
            # In a file without line breaks, the line alone would not say which row.
            where = Place(self._name, self._line, count if self._line == last_line else 0)
            last_line = self._line
            yield where, self._value()
        if in_array:
            raise RowError("broken JSON", "the file ends inside its list", "save or copy it again")

    def _next_mark(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._parser.parse_at(self._text, self._at)
                if end < len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    self._advance(error.pos)
                    raise broken_json(error, self._column + 1) from None
        try:
            check_decoded(self._text[self._at : end])
        except RowError as error:
            value = error
        self._advance(end)
        return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        last_break = self._text.rfind("\n", self._at, to)
        self._column = self._column + to - self._at if last_break < 0 else to - last_break - 1
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        check_row_length(held, Place(self._name, self._line))
        # Doubling keeps the parsing of a long row linear.
        more = self._file.read(max(_CHUNK, min(held, limits.MAX_ROW_CHARS + 1 - held)))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
            check_value_count(self._text)
        return bool(more)


def _document(record: Record, file: DataFile) -> Iterator[Record]:
    """Returns the rows of a file that is one object, which is a single row or some wrapper around the rows."""
    document: Any = record[1]
    if file.is_nested_row(document):
        return iter([record])
    known = file.reading.options.known_columns()
    columns = [key for key in document if plain(key) in known]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    wrapped = [key for key in lists if key not in columns and any(plain(inner) in known for inner in document[key][0])]
    cells = list(document.values())
    if wrapped and len(columns) < 2 and not set(lists) & set(columns):
        if len(wrapped) > 1:
            cause = f"{file.name} holds several lists of rows: {listed(wrapped)}"
            raise InputError(f"{cause}. Fix: save each in its own file.")
        file.reading.note(f"rows under {wrapped[0]!r}")
        return numbered(document[wrapped[0]], file.name)
    if cells and all(map(kind_named, document)):  # rows by their pictures
        return numbered(map(_with_picture, document, cells), file.name)
    if cells and all(isinstance(cell, dict) for cell in cells):
        if not columns:  # rows by their ids
            return numbered(cells, file.name)
        if len(cells) > 1 and all(cell.keys() == cells[0].keys() for cell in cells):  # pandas' to_json()
            rows = ({column: cell[index] for column, cell in document.items()} for index in cells[0])
            return numbered(rows, file.name)
    return iter([record])


def _with_picture(name: str, cell: Any) -> dict[str, Any]:
    row = cell if isinstance(cell, dict) else {"label": cell}
    return row if Columns(row, {}, {}).candidates("image") else {"image": name, **row}


FORMAT = FileFormat(_read, (".jsonl", ".json", ".ndjson"), uniform=False)
