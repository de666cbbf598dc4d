"""Results as CSV, for a spreadsheet: JSON answers become columns, and no cell can be run as a formula."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from .json_fields import fields_in

FIRST = ("where", "images", "question", "answer", "confidence", "checked")
LAST = ("truncated", "error", "original")
OURS = (*FIRST, "id", "system", "boxes", *LAST)
SCORES = ("score", "rejected", "rejected_score")  # of a reward model
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?")


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def could_run(text: str) -> bool:
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return is_formula and not _NUMBER.fullmatch(text)


def guarded(text: str) -> str:
    """Spreadsheets take an apostrophe to mean that text follows."""
    return f"'{text}" if could_run(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and could_run(text[1:]) else text


def csv_line(cells: Sequence[Any], delimiter: str = ",") -> str:
    line = io.StringIO()
    # Quotes keep a cell whole where a spreadsheet splits at semicolons, which could start a formula.
    csv.writer(line, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerow(guarded(as_text(cell)) for cell in cells)
    return line.getvalue()


def paths_cell(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else as_text(list(paths) or None)


def column_of(field: str, are_scores: bool) -> str:
    """Returns the name of the column for a field of the answer."""
    is_taken = field.strip().casefold() in ("", *OURS, *(SCORES if are_scores else ()))
    return f"answer.{field}".strip() if is_taken else field.strip()


def field_cells(answer: str, are_scores: bool) -> dict[str, str]:
    return {column_of(name, are_scores): field.text for name, field in fields_in(answer).items()}
