"""Results as CSV and as JSONL: how a row is written, and how a file that a person has saved is read back."""

import codecs
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, RowError
from ..ingest.formats import csv_files
from ..ingest.formats.data_file import DataFile
from ..ingest.source import Reading, ReadOptions
from ..results.cells import FIRST, LAST, csv_line, field_cells, paths_cell
from ..system.console import warn
from ..unused_inputs import UnusedInputs

Row = dict[str, Any]
MOST_COLUMNS = 200  # what has no column is still in `answer`


class JsonLines:
    def row_of(self, result: Mapping[str, Any]) -> Row:
        return dict(result)

    def appended(self, row: Row) -> bytes | None:
        return self.whole([row])

    def whole(self, rows: Sequence[Row]) -> bytes:
        return _encoded("".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))

    def read(self, path: Path) -> list[Row]:
        rows = []
        for where, line in _opened(path).lines():
            try:
                rows += [dict(json.loads(line))] if line.strip() else []
            except (TypeError, ValueError):
                raise _unreadable(where, "it is not a JSON object") from None
        return rows


class CsvFile:
    """JSON answers become columns. After a save, the person's own columns, order and delimiter are kept."""

    def __init__(self, are_scores: bool) -> None:
        self._are_scores, self._delimiter = are_scores, ","
        unused = ("confidence", "truncated") if are_scores else ()  # a reward model writes no answer of its own
        self._columns = [name for name in (*FIRST, *LAST) if name not in unused]
        self._is_marked = False  # with the byte-order mark, without which Excel shows é as Ã©

    def row_of(self, result: Mapping[str, Any]) -> Row:
        cells = {**result, "images": paths_cell(result["images"]), "checked": ""}
        fields = field_cells(result.get("answer", ""), self._are_scores).items()
        room = len(FIRST) + len(LAST) + MOST_COLUMNS - len(self._columns)
        left_out = [name for name, _ in fields if name not in self._columns][max(room, 0) :]
        return cells | {name: cell for name, cell in fields if name not in left_out}

    def appended(self, row: Row) -> bytes | None:
        """Returns None if the row changes the file's first line too."""
        line = self._line(row)
        return line if set(row) <= set(self._columns) and (self._is_marked or line.isascii()) else None

    def whole(self, rows: Sequence[Row]) -> bytes:
        added = dict.fromkeys(name for row in rows for name in row if name not in self._columns)
        place = min((self._columns.index(name) for name in LAST if name in self._columns), default=len(self._columns))
        self._columns[place:place] = added
        text = b"".join([_encoded(csv_line(self._columns, self._delimiter)), *map(self._line, rows)])
        self._is_marked = not text.isascii()
        return codecs.BOM_UTF8 * self._is_marked + text

    def read(self, path: Path) -> list[Row]:
        file, rows = _opened(path), []
        for where, row in csv_files.records(file):
            if isinstance(row, RowError):
                raise _unreadable(where, row.cause)
            rows.append({name.removeprefix("'"): cell for name, cell in row.items()})
        for warning in file.reading.unused_inputs.warnings():
            warn(warning)
        if rows:
            self._columns = list(rows[0])
            self._delimiter = file.delimiter
        return rows

    def _line(self, row: Row) -> bytes:
        return _encoded(csv_line([row.get(name) for name in self._columns], self._delimiter))


def _opened(path: Path) -> DataFile:
    return DataFile(path, path.name, Reading(ReadOptions(unanswered=True), UnusedInputs()))


def _unreadable(where: object, cause: str) -> InputError:
    return InputError(
        f"{where} holds changes that this command did not write and cannot read: {cause}. The file is left as it is. "
        "Correct that line and repeat the command, or give another --output-path."
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # file names can hold lone surrogates
