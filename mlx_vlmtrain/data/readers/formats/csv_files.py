"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ....errors import InputError, RowError
from ....system.console import counted
from ... import limits
from ...conversation import Place
from ..json_parser import too_large
from ..source import Record
from .data_file import DataFile, check_decoded, check_row_length
from .headers import HEADER_WITHIN, header_hits, header_index, refuse_repeats, without_trailing_blanks

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_QUOTING = 'put the cell in double quotes, and write each quote inside it as ""'


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    spaced: bool  # typed with a space after each delimiter


def records(file: DataFile) -> Iterator[Record]:
    known = file.reading.options.known_columns()
    with file.text() as text:
        opening = io.StringIO(text.read(1 << 16))
    header = _find_header(opening.readlines()[:HEADER_WITHIN], known)
    if header is None:
        return
    refuse_repeats(header.names, known, Place(file.name, header.line))
    if header.delimiter != ("\t" if file.path.suffix.lower() == ".tsv" else ","):
        file.reading.note(f"separated by {_DELIMITERS[header.delimiter]}")
    if header.line > 1:
        file.reading.note(f"header on line {header.line}")
    yield from _rows(file, header)


def _find_header(lines: list[str], known: frozenset[str]) -> _Header | None:
    """The first row that names known columns: there may be a title above it, and a table inside a cell below."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = [row for row in _opening_rows(lines, delimiter) if any(row[1])]
        if not rows:
            continue
        index = header_index([cells for _, cells in rows], known)
        number, cells = rows[index]
        names, line = without_trailing_blanks(cells), lines[number - 1]
        width = sum(map(bool, names))
        if (
            index
            and delimiter == "|"
            and (line.lstrip().startswith("|") or '"' in "".join(lines[: number - 1] + names))
        ):
            continue  # Markdown, in a cell of a table with another delimiter
        spaced = width > 1 and line.count(delimiter + " ") >= line.count(delimiter)
        below = [len(cells) for _, cells in rows[index + 1 : index + 6]]
        shapes_the_rows = width > 1 and set(below) == {len(cells)}
        rank = (shapes_the_rows, -number * shapes_the_rows, header_hits(names, known), width > 1, -number, width)
        candidates.append((rank, _Header(delimiter, number, names, spaced)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _opening_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]


def _rows(file: DataFile, header: _Header) -> Iterator[Record]:
    size, repeats = 0, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(file.lines(), header.line, None):
            size += len(line)
            check_row_length(size, where)
            if line.count(header.delimiter) > limits.MAX_ROW_VALUES:
                raise InputError(f"{where}: {too_large(f'{limits.MAX_ROW_VALUES:,} cells')}")
            yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        where, size = Place(file.name, header.line + reader.line_num + 1), 0
        # The limit is process-wide, and its default is too small for a data: URL.
        usual_limit = csv.field_size_limit(limits.MAX_ROW_CHARS)
        try:
            cells = next(reader, None)
        except csv.Error:
            end = header.line + reader.line_num
            fault = "out of place" if end == where.line else f"left open, and swallows lines up to {end}"
            yield where, RowError("broken CSV", f"a quote is {fault}", _QUOTING)
            continue
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            break
        if [cell.strip("\ufeff ") for cell in cells[: len(header.names)]] == header.names:
            repeats += 1  # files that were joined, each with its header
        elif "".join(cells).strip().strip("\x1a") and cells != ["```"]:  # which ends a table copied from a chat
            yield where, _row(cells, header)
    if repeats:
        file.reading.note(f"{counted(repeats, 'repeated header')} skipped")


def _row(cells: list[str], header: _Header) -> dict[str, str] | RowError:
    try:
        check_decoded("".join(cells))
    except RowError as error:
        return error
    if "".join(cells[len(header.names) :]).strip():
        cause = f"the row has {len(cells)} cells for {len(header.names)} columns"
        return RowError("broken CSV", cause, f"put double quotes around cells with {_DELIMITERS[header.delimiter]}")
    return {column: cell for column, cell in itertools.zip_longest(header.names, cells, fillvalue="") if column}
