"""The row of a sheet that names its columns."""

from collections.abc import Sequence

from ....errors import InputError
from ...conversation import Place
from ..columns import plain

HEADER_WITHIN = 50  # lines


def header_index(rows: Sequence[Sequence[str]], known: frozenset[str]) -> int:
    """There may be a title above it."""
    ranks = [(header_hits(cells, known), sum(map(bool, cells)) > 1) for cells in rows]
    return ranks.index(max(ranks))


def header_hits(cells: Sequence[str], known: frozenset[str]) -> int:
    """Two known names are as good as any more."""
    return min(sum(plain(cell) in known for cell in cells), 2) if sum(map(bool, cells)) > 1 else 0


def without_trailing_blanks(cells: list[str]) -> list[str]:
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell), default=0)]


def refuse_repeats(names: Sequence[str], known: frozenset[str], where: Place) -> None:
    used = [plain(name) for name in names if plain(name) in known]
    twice = [name for name in used if used.count(name) > 1]
    if twice:
        raise InputError(f"{where}: two columns are named {twice[0]!r}. Fix: rename one of them.")
