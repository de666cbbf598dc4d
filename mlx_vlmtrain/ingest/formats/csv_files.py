"""Reads CSV and TSV, as spreadsheets save them and as scripts write them. Every cell stays text."""

import csv
import io
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system import limits
from ...system.console import counted
from ..kinds import kind_named
from ..source import Record
from ..values import too_large
from .data_file import DataFile, FileFormat, check_decoded, check_row_length
from .headers import HEADER_WITHIN, Header, check_header, header_hits, header_of

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}
_QUOTING = 'put the cell in double quotes, and write each quote inside it as ""'

Line = tuple[Place, str]


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    header: Header
    skipped: int  # lines before the first row
    spaced: bool  # typed with a space after each delimiter

    def split(self, line: str) -> list[str]:
        """Splits a line, taking quotes for text. After a picture's name and a space, the rest of it is one cell."""
        cells = line.rstrip("\n").split(self.delimiter, 1 if self.delimiter == " " else -1)
        return [cell.lstrip(" ") for cell in cells] if self.spaced else cells


def records(file: DataFile) -> Iterator[Record]:
    dialect = _find_dialect(io.StringIO(file.opening(1 << 16)).readlines()[:HEADER_WITHIN], file)
    if dialect is None:
        return
    header, note, file.delimiter = dialect.header, file.reading.note, dialect.delimiter
    check_header(header, Place(file.name, dialect.skipped), file)
    if dialect.delimiter != ("\t" if file.path.suffix.lower() == ".tsv" else ","):
        note(f"separated by {_DELIMITERS[dialect.delimiter]}")
    if dialect.skipped > header.is_written:
        note(f"header on line {dialect.skipped}" if header.is_written else f"rows from line {dialect.skipped + 1}")
    rows = _quoted_rows(file, dialect)
    has_quotes = dialect.delimiter != " " and any('"' in line for _, line in _lines(file, dialect))
    if not has_quotes or _quotes_are_text(file, dialect):
        rows = ((where, dialect.split(line)) for where, line in _lines(file, dialect))
    repeats = 0
    for where, cells in rows:
        if isinstance(cells, RowError):
            yield where, cells
        elif [cell.strip("\ufeff ") for cell in cells[: len(header.names)]] == header.names:
            repeats += 1  # files that were joined, each with its header
        elif "".join(cells).strip().strip("\x1a") and cells != ["```"]:  # which ends a table copied from a chat
            yield where, _row(cells, dialect)
    if repeats:
        note(f"{counted(repeats, 'repeated header')} skipped")


def _find_dialect(lines: list[str], file: DataFile) -> _Dialect | None:
    """Tries each delimiter on the first lines, and takes the one that gives the most plausible header and rows.

    `csv.Sniffer` would be misled by a title above the header, or by a table inside a cell below it.
    """
    candidates, known = [], file.reading.options.known_columns()
    for delimiter in _DELIMITERS:
        rows = [row for row in _opening_rows(lines, delimiter) if any(row[1])]
        if not rows:
            continue
        header = header_of([cells for _, cells in rows], file)
        index = header.first_row - header.is_written
        (number, cells), names = rows[index], header.names
        line, width = lines[number - 1], sum(map(bool, names))
        is_markdown = line.lstrip().startswith("|") or '"' in "".join(lines[: number - 1] + names)
        if delimiter == "|" and index and is_markdown:
            continue
        if delimiter == " " and (index or header.is_written or names[0] != "image"):
            continue
        spaced = width > 1 and line.count(delimiter + " ") >= line.count(delimiter)
        below = [len(cells) for _, cells in rows[index + 1 : index + 6]]
        shapes_the_rows = width > 1 and set(below) == {len(cells)}
        hits = header_hits(names, known) if header.is_written else 2 * (width > 1)
        rank = (shapes_the_rows, -number * shapes_the_rows, hits, width > 1, -number, delimiter != " ", width)
        # Its first line is a row, in which this delimiter sets the name of a picture apart.
        is_list = not (header.is_written or index) and width > 1 and delimiter != " " and any(map(_is_name, cells))
        skipped = number if header.is_written else rows[index - 1][0] if index else 0
        candidates.append(((is_list, *rank), _Dialect(delimiter, header, skipped, spaced)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _is_name(cell: str) -> bool:
    return kind_named(cell) is not None and not any(mark in cell for mark in '\t;|"')


def _opening_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows of these lines, each with the number of its last line."""
    if delimiter == " ":
        yield from ((number, line.strip().split(" ", 1)) for number, line in enumerate(lines, 1))
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]


def _lines(file: DataFile, dialect: _Dialect) -> Iterator[Line]:
    for where, line in itertools.islice(file.lines(), dialect.skipped, None):
        if line.count(dialect.delimiter) > limits.MAX_ROW_VALUES:
            raise InputError(f"{where}: {too_large(f'{limits.MAX_ROW_VALUES:,} cells')}")
        yield where, line


def _quotes_are_text(file: DataFile, dialect: _Dialect) -> bool:
    """Returns whether a script wrote its cells unquoted: each line is a whole row, and not all are valid CSV."""
    lines, enclosed, has_stray_quote = 0, 0, False
    for _, line in _lines(file, dialect):
        cells = dialect.split(line)
        if line.strip() and len(cells) != len(dialect.header.names):
            return False
        quoted = [cell for cell in cells if len(cell) > 1 and cell[0] == cell[-1] == '"']
        if any('""' in cell for cell in quoted):  # which only a writer of CSV makes
            return False
        lines, enclosed = lines + bool(line.strip()), enclosed + bool(quoted)
        has_stray_quote |= any('"' in (cell[1:-1] if cell in quoted else cell) for cell in cells)
    if not has_stray_quote or 2 * enclosed > lines or _has_cells_of_several_lines(file, dialect):
        return False
    file.reading.note("quotation marks are text")
    return True


def _has_cells_of_several_lines(file: DataFile, dialect: _Dialect) -> bool:
    rows = (cells for _, cells in _quoted_rows(file, dialect) if not isinstance(cells, RowError))
    return any("\n" in cell for cells in rows for cell in cells)


def _quoted_rows(file: DataFile, dialect: _Dialect) -> Iterator[tuple[Place, list[str] | RowError]]:
    """Yields the rows as CSV. A stray quote costs only its line, since those it would swallow are read again."""
    unread, again = _lines(file, dialect), deque[Line]()
    taken: list[Line] = []

    def lines() -> Iterator[str]:
        size = 0
        while line := (again.popleft() if again else next(unread, None)):
            size += len(line[1])
            taken.append(line)
            check_row_length(size, taken[0][0])
            yield line[1]

    while True:
        taken.clear()
        reader = csv.reader(lines(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True)
        # The limit is process-wide, and its default is too small for a data: URL.
        usual_limit = csv.field_size_limit(limits.MAX_ROW_CHARS)
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = None
        finally:
            csv.field_size_limit(usual_limit)
        if not taken:
            return
        if cells is None or (taken[1:] and _swallows_rows(taken, dialect, file)):
            fault = f"left open, and would swallow lines up to {taken[-1][0].line}" if taken[1:] else "out of place"
            again.extendleft(reversed(taken[1:]))
            yield taken[0][0], RowError("broken CSV", f"a quote is {fault}", _QUOTING)
        else:
            yield taken[0][0], cells


def _swallows_rows(lines: list[Line], dialect: _Dialect, file: DataFile) -> bool:
    """Says whether lines that are valid as one row are each a row with a picture. With no pictures, it warns."""

    first, *others = (dialect.split(line) for _, line in lines)
    has_extensions = any(map(kind_named, first))

    def has_picture(cells: list[str]) -> bool:
        names = [cell.strip() for cell in cells if len(cell) < 1024 and (kind_named(cell) or not has_extensions)]
        return any(file.media.exists(name) or file.media.find(name) or "://" in name for name in names)

    whole = [cells for cells in others if len(cells) == len(first) == len(dialect.header.names) > 1]
    if whole and has_picture(first) and any(map(has_picture, whole)):
        return True
    if len(whole) == len(others) and (
        dialect.delimiter == "\t" or any(kind_named(cell) for cell in itertools.chain(*whole))
    ):
        file.reading.unused_inputs.remark(
            f"{lines[0][0]}: a quoted cell goes on to line {lines[-1][0].line}. If those lines are rows, {_QUOTING}."
        )
    return False


def _row(cells: list[str], dialect: _Dialect) -> dict[str, str] | RowError:
    names = dialect.header.names
    try:
        check_decoded("".join(cells))
    except RowError as error:
        return error
    if "".join(cells[len(names) :]).strip():
        cause = f"the row has {len(cells)} cells for {len(names)} columns"
        return RowError("broken CSV", cause, f"put double quotes around cells with {_DELIMITERS[dialect.delimiter]}")
    # A column with no name is kept, so that it is not lost without a word. pandas writes its index as the first.
    names = [name or ("Unnamed: 0" if place == 1 else f"column_{place}") for place, name in enumerate(names, 1)]
    return dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


FORMAT = FileFormat(records, (".csv", ".tsv"), is_sheet=True)
