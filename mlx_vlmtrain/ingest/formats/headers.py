"""Finds the row of a CSV file or a sheet that names its columns, if it has one."""

from collections.abc import Sequence
from typing import NamedTuple

from ...data.conversation import Place
from ...errors import InputError
from ..columns import plain
from ..kinds import kind_named
from .data_file import DataFile

HEADER_WITHIN = 50  # lines


class Header(NamedTuple):
    first_row: int  # the index of the row after it
    names: list[str]
    is_written: bool  # if not, the columns are named for their places


def header_of(rows: Sequence[Sequence[str]], file: DataFile) -> Header:
    """Returns the row with the most known names, above any that names a picture. With none, columns are numbered."""
    known = file.reading.options.known_columns()
    first, column = _first_picture(rows, file)
    ranks = [(header_hits(cells, known), _filled(cells) > 1) for cells in rows[:first]]
    if ranks and (column is None or max(ranks) > (0, False) or _filled(rows[first]) == 1 or _is_name(rows[0], known)):
        index = ranks.index(max(ranks))
        return Header(index + 1, _without_trailing_blanks(rows[index]), True)
    assert column is not None
    fullest = next((cells for cells in rows[first:] if _filled(cells) > 1), rows[first])
    width = max(len(_without_trailing_blanks(fullest)), column + 1)
    names = [f"column_{place}" for place in range(1, width + 1)]
    names[column] = "video" if kind_named(rows[first][column]) == "video" else "image"
    return Header(first, names, False)


def header_hits(cells: Sequence[str], known: frozenset[str]) -> int:
    """Counts the known names in a row, up to two, which are as good as any more."""
    return min(sum(plain(cell) in known for cell in cells), 2) if _filled(cells) > 1 else 0


def check_header(header: Header, where: Place, file: DataFile) -> None:
    options = file.reading.options
    used = [plain(name) for name in header.names if plain(name) in options.known_columns()]
    twice = [name for name in used if used.count(name) > 1]
    if twice:
        raise InputError(f"{where}: two columns are named {twice[0]!r}. Fix: rename one of them.")
    if header.is_written:
        return
    file.reading.note("no header")
    if len(header.names) > 2 and options.needs_answers and not options.named_column("answer"):
        last = next(name for name in reversed(header.names) if name.startswith("column"))
        raise InputError(
            f"{file.name} has no header, so nothing says what its {len(header.names)} columns hold. Fix: add a first "
            f"line that names them, such as image,question,answer or image,xmin,ymin,xmax,ymax,label; or name the "
            f"answer by its place, as in --columns answer={last}."
        )


def _first_picture(rows: Sequence[Sequence[str]], file: DataFile) -> tuple[int, int | None]:
    """Returns the first row that names a picture, and the column. A bare name counts only if there is such a file."""
    for index, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            # A title may end with the name of a file.
            if kind_named(cell) and (" " not in cell or _filled(cells) > 1 or file.media.exists(cell)):
                return index, column
    known = file.reading.options.known_columns()
    if len(rows) > 1 and _filled(rows[0]) > 1 and not _is_name(rows[0][:1], known) and header_hits(rows[0], known) < 2:
        for column, pair in enumerate(zip(rows[0], rows[1])):
            if all(map(file.media.find, pair)):
                return 0, column
    return len(rows), None


def _is_name(cells: Sequence[str], known: frozenset[str]) -> bool:
    return any(plain(cell) in known for cell in cells)


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _without_trailing_blanks(cells: Sequence[str]) -> list[str]:
    return list(cells[: max((number for number, cell in enumerate(cells, 1) if cell), default=0)])
