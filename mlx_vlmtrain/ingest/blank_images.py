"""A blank picture cell in a sheet: a row of text alone, or what was a merged cell before it was saved as CSV."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..data.conversation import BadRow, Conversation
from ..errors import InputError
from ..system.console import counted
from .source import Reading
from .values import is_blank

_POINTS_AT_A_PICTURE = re.compile(r"\b(image|photo|picture|shown|pictured|visible|this|these|here|it)\b", re.I)


class BlankImages:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._above: dict[str, Any] = {}
        self._filled: list[int] = []  # positions of rows
        self._blank: list[int] = []

    def start_table(self) -> None:
        self._above = {}

    def see(self, position: int, cells: dict[str, Any], columns: Sequence[str]) -> None:
        """Fills `cells` from the row above, if the user has said to."""
        if not all(is_blank(cells.get(name)) for name in columns):
            self._above = {name: cells.get(name) for name in columns}
            self._filled.append(position)
        elif self._above and self._reading.use("blank_images") == "above":
            cells.update(self._above)
        elif self._above and not self._reading.options.blank_images:
            self._blank.append(position)

    def check(self, results: Sequence[Conversation | BadRow]) -> None:
        rows = {position: row for position, row in enumerate(results) if isinstance(row, Conversation)}
        blank = [rows[position] for position in self._blank if position in rows and not rows[position].images]
        if not blank:
            return
        with_pictures = {_question(rows[position]) for position in self._filled if position in rows}
        questions = [_question(row) for row in blank]
        each_has_some = len(self._filled) > 1 and all(b - a > 1 for a, b in pairwise([*self._filled, len(results)]))
        is_repeated = len(set(questions)) < len(questions) or not with_pictures.isdisjoint(questions)
        cause = f"{blank[0].where}: the picture's cell is blank under a filled one, in {counted(len(blank), 'row')}"
        fix = "give --blank-images above if these ask about the picture above them, or --blank-images none"
        if each_has_some or is_repeated or any(map(_POINTS_AT_A_PICTURE.search, questions)):
            raise InputError(f"{cause}, as merged cells leave it. Fix: {fix} to train them as text alone.")
        self._reading.unused_inputs.remark(f"{cause}, which train as text alone. To settle it, {fix}.")


def _question(row: Conversation) -> str:
    return " ".join(turn.text.strip() for turn in row.turns if turn.role == "user")
