"""The rows that are most likely to be mislabelled, as a page, a spreadsheet and text."""

import codecs
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..arguments import checked_call
from ..config import StrPath
from ..data.imaging import Imaging
from ..errors import InputError
from ..evaluation.scores import Prediction
from ..predicting.tables import csv_line, paths_cell
from ..system.console import counted
from ..system.files import check_output, replacing
from ..system.own_files import SUSPECTS_PAGE, SUSPECTS_TABLE
from .html import fragment
from .text import aligned, one_line

ROWS_ON_THE_PAGE = 200


class Audit:
    """`rows` has a dict for each answer, the most suspect first."""

    def __init__(self, suspects: Sequence[Prediction], imaging: Imaging, inputs: Sequence[Path]) -> None:
        self._suspects, self._imaging, self._inputs = suspects, imaging, inputs
        self.rows = [_line(rank, row) for rank, row in enumerate(suspects, 1)]

    @property
    def verdict(self) -> str:
        differing = sum(row.rightness < 1 for row in self._suspects)
        if differing:
            return f"The model answers {differing:,} of {counted(len(self.rows), 'row')} in another way."
        return (
            "The model repeats every given answer. Either none is wrong, or it has learned the wrong ones by heart, "
            "which an earlier checkpoint or a shorter run would show."
        )

    @checked_call
    def save(self, output_path: StrPath) -> None:
        """Writes suspects.html and suspects.csv into that folder."""
        page, table = output_files(output_path, self._inputs)
        text = "".join(map(csv_line, [list(self.rows[0]), *(_cells(row) for row in self.rows)]))
        encoded = text.encode(errors="backslashreplace")
        html = fragment("checks.jinja", "audit_page", self, self._shown(ROWS_ON_THE_PAGE), self._imaging)
        for path, content in ((page, html.encode()), (table, encoded if text.isascii() else codecs.BOM_UTF8 + encoded)):
            with replacing(path) as scratch:
                scratch.write_bytes(content)

    def _shown(self, most: int) -> list[tuple[Prediction, dict[str, Any]]]:
        return list(zip(self._suspects[:most], self.rows))

    def __repr__(self) -> str:
        top = [
            (row["where"][-40:], one_line(row["given"], 50), one_line(row["answer"], 50), f"{row['suspicion']:.3f}")
            for row in self.rows[:10]
        ]
        return f"{aligned([('row', 'given', 'the model', 'suspicion'), *top])}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return fragment("checks.jinja", "audit_cell", self, self._shown(6), self._imaging)


def output_files(output_path: StrPath, inputs: Sequence[Path]) -> tuple[Path, Path]:
    """Makes the folder."""
    folder = Path(output_path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --output-path a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in (SUSPECTS_PAGE, SUSPECTS_TABLE):
        check_output(folder / name, inputs, "--output-path")
    return folder / SUSPECTS_PAGE, folder / SUSPECTS_TABLE


def _line(rank: int, row: Prediction) -> dict[str, Any]:
    return {
        "rank": rank,
        "where": row.where,
        "images": [image.source.name for image in row.images],
        "question": row.question,
        "given": row.references[0],
        "answer": row.answers["tuned"],
        "confidence": round(row.confidences["tuned"], 6),
        "suspicion": round(-math.expm1(-row.surprises["tuned"]), 6),
    }


def _cells(row: dict[str, Any]) -> list[Any]:
    return list((row | {"images": paths_cell(row["images"])}).values())
