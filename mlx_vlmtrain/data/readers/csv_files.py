"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ...errors import InputError, RowError
from ...system.console import counted
from .. import limits
from .columns import KNOWN, plain
from .source import ReadOptions, Record, Table
from .textfiles import bounded_lines, check_decoded, open_text, row_too_long
from .values import too_large

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_HEADER_WITHIN = 50  # lines
_QUOTING = 'put the cell in double quotes, and write each quote inside it as ""'


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    spaced: bool  # typed with a space after each delimiter


def csv_table(path: Path, name: str, options: ReadOptions) -> Table:
    notes: list[str] = []
    return Table(_records(path, name, options, notes), path.parent, notes, uniform=True)


def _records(path: Path, name: str, options: ReadOptions, notes: list[str]) -> Iterator[Record]:
    known = KNOWN | {plain(part) for column in options.columns.values() for part in (column, *column.split("+"))}
    with open_text(path, notes) as file:
        lines = list(itertools.islice(io.StringIO(file.read(1 << 16)), _HEADER_WITHIN))
        header = _find_header(lines, known)
        if header is None:
            return
        used = [plain(column) for column in header.names if plain(column) in known]
        if twice := next((column for column in used if used.count(column) > 1), None):
            raise InputError(f"{name}:{header.line}: two columns are named {twice!r}. Fix: rename one of them.")
        if header.delimiter != ("\t" if path.suffix.lower() == ".tsv" else ","):
            notes.append(f"separated by {_DELIMITERS[header.delimiter]}")
        if header.line > 1:
            notes.append(f"header on line {header.line}")
        file.seek(0)
        yield from _rows(file, name, header, notes)


def _find_header(lines: list[str], known: frozenset[str]) -> _Header | None:
    """The first line that names known columns: there may be a title above it."""
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [cell.strip() for cell in cells]
            while names and not names[-1]:
                names.pop()
            if width := sum(map(bool, names)):
                hits = sum(plain(column) in known for column in names) if width > 1 else 0
                spaced = width > 1 and line.count(delimiter + " ") >= line.count(delimiter)
                rank = (min(hits, 2), width > 1, -number, width)
                candidates.append((rank, _Header(delimiter, number, names, spaced)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _rows(file: TextIO, name: str, header: _Header, notes: list[str]) -> Iterator[Record]:
    start, size, repeats = header.line + 1, 0, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(bounded_lines(file, name), header.line, None):
            size += len(line)
            if size > limits.MAX_ROW_CHARS:
                raise InputError(f"{name}:{start}: {row_too_long()}")
            if line.count(header.delimiter) > limits.MAX_ROW_VALUES:
                raise InputError(f"{name}:{start}: {too_large(f'{limits.MAX_ROW_VALUES:,} cells')}")
            yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        start, size = header.line + reader.line_num + 1, 0
        # The limit is process-wide, and its default is too small for a data: URL.
        usual_limit = csv.field_size_limit(limits.MAX_ROW_CHARS)
        try:
            cells = next(reader, None)
        except csv.Error:
            end = header.line + reader.line_num
            cause = (
                "a quote is out of place" if end == start else f"a quote is left open, and swallows lines up to {end}"
            )
            yield f"{name}:{start}", RowError("broken CSV", cause, _QUOTING)
            continue
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            break
        if [cell.strip("\ufeff ") for cell in cells[: len(header.names)]] == header.names:
            repeats += 1  # files that were joined, each with its header
        elif "".join(cells).strip().strip("\x1a"):
            yield f"{name}:{start}", _row(cells, header)
    if repeats:
        notes.append(f"{counted(repeats, 'repeated header')} skipped")


def _row(cells: list[str], header: _Header) -> dict[str, str] | RowError:
    try:
        check_decoded("".join(cells))
    except RowError as error:
        return error
    if "".join(cells[len(header.names) :]).strip():
        cause = f"the row has {len(cells)} cells for {len(header.names)} columns"
        return RowError("broken CSV", cause, f"put double quotes around cells with {_DELIMITERS[header.delimiter]}")
    return {column: cell for column, cell in itertools.zip_longest(header.names, cells, fillvalue="") if column}
