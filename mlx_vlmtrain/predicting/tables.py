"""Results as CSV, for a spreadsheet: JSON answers become columns, and no cell can be run as a formula."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..measures.answers import FENCED

MOST_COLUMNS = 200  # what has no column is still in `answer`
_FIRST, _LAST = ("where", "images", "question"), ("answer", "confidence", "truncated", "error")
_OURS = (*_FIRST, "id", "boxes", *_LAST)
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?")


class _Number(str):
    """As the model wrote it: 1.50 is not to become 1.5."""


def as_cell(value: Any) -> str:
    """Spreadsheets take an apostrophe to mean that text follows."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    could_run = text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{text}" if could_run and not _NUMBER.fullmatch(text) else text


def csv_line(cells: Sequence[Any]) -> str:
    line = io.StringIO()
    # Quotes keep a cell whole where a spreadsheet splits at semicolons, which could start a formula.
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(as_cell, cells))
    return line.getvalue()


def paths_cell(paths: Sequence[str]) -> Any:
    return paths[0] if len(paths) == 1 else list(paths) or None


def cells_of(result: Mapping[str, Any]) -> dict[str, Any]:
    cells = {**result, "images": paths_cell(result["images"])}
    text = FENCED.sub(r"\1", result.get("answer", ""))
    try:
        fields = json.loads(text)
        spelled = json.loads(text, parse_float=_Number, parse_int=_Number)
    except (ValueError, RecursionError):
        return cells
    for name, value in _leaves(fields, spelled, "") if isinstance(fields, dict) and fields else ():
        cells[f"answer.{name}" if name.strip().casefold() in ("", *_OURS, *result) else name] = value
    return cells


def columns_with(columns: Sequence[str], cells: Mapping[str, Any], are_scores: bool) -> list[str]:
    """Those so far, and any that this row adds. A reward model writes no answer to be sure of, or to cut short."""
    added = [name for name in (*columns, *cells) if name not in (*_FIRST, *_LAST)]
    names = [*_FIRST, *_LAST[:2], *list(dict.fromkeys(added))[:MOST_COLUMNS], *_LAST[2:]]
    return [name for name in names if not (are_scores and name in ("confidence", "truncated"))]


def _leaves(value: Any, spelled: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A list stays in one cell."""
    if isinstance(value, dict) and value:
        for key in value:
            yield from _leaves(value[key], spelled[key], f"{path}.{key}" if path else key)
    else:
        yield path, spelled if isinstance(spelled, _Number) else value
