"""Writes `predict`'s results as CSV or JSONL.

The file grows a row at a time, and whatever a person saves into it meanwhile is kept.
"""

import codecs
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, RowError
from ..ingest import Purpose
from ..ingest.formats import csv_files
from ..ingest.formats.data_file import DataFile
from ..ingest.source import Reading, ReadOptions
from ..results.cells import FIRST, LAST, SCORES, csv_line, field_cells, paths_cell, per_field_cells
from ..results.originals import decoded, journal_key
from ..system.console import warn
from ..system.files import replacing, stat_of, stat_once_saved
from ..system.journal import Journal, digest_of, is_as_written
from ..unused_inputs import UnusedInputs

SUFFIXES = (".jsonl", ".csv")
MOST_COLUMNS = 200  # what has no column is still in `answer`
Row = dict[str, Any]


class ResultsFile:
    """Writes results, and merges a person's edits. Its journal has a digest of each line, which reveals an edit."""

    def __init__(self, path: Path, journal: Journal, keys: Sequence[str], are_scores: bool) -> None:
        """`keys` are those of the rows, in their order."""
        self.path, self._journal, self._keys = path, journal, keys
        self._format = CsvFormat(are_scores) if path.suffix.lower() == ".csv" else JsonLinesFormat()
        self._results: dict[str, Row] = {}  # what this command has answered, by key
        self._rows: list[Row] = []  # what the file holds
        self._settled: set[str] = set()  # the keys of rows that a person has saved or deleted
        self._stat: tuple[int, ...] | None = None  # the file's inode, size and time after the last write
        self._is_started = self._has_edits = False

    def continue_from_file(self) -> None:
        """Merges the edits of an unfinished file. It refuses any other file that differs from what was written."""
        self._stat = stat_of(self.path) or None  # it may be saved while the model loads
        if not self.path.exists() or is_as_written(self.path, self._journal):
            return
        if self._journal.get("written"):
            self._merge_edits()
        # A sheet that was opened during the run, and saved after it, lacks the last rows.
        lacks_rows = isinstance(self._format, CsvFormat) and self._keys[-1] not in self._settled
        if not self._settled or (self._journal.get("finished") and not lacks_rows):
            raise InputError(
                f"{self.path} holds changes or lines that this command did not write, and they would be lost. "
                "Give another --output-path, or --overwrite."
            )

    def add(self, key: str, result: Mapping[str, Any]) -> None:
        row = self._results[key] = self._format.row_of(result)
        if self._is_changed():
            self._merge_edits()
            self._write_all()
        elif key not in self._settled:
            self._rows.append(row)
            if text := self._is_started and self._format.appended(row):
                self._write(text, anew=False)
            else:
                self._write_all()
        if "answer" in result:
            self._journal.put(f"line {key}", 1)
            self._journal.put(journal_key(result), result["original"])

    def finish(self) -> None:
        if self._is_changed():
            self._merge_edits()
            self._write_all()
        if not self._has_edits:  # a file with edits is the user's data, and has to stay known as that
            self._journal.put("finished", digest_of(self._format.whole(self._rows)))

    def _is_changed(self) -> bool:
        return self._stat is not None and stat_of(self.path) != self._stat

    def _merge_edits(self) -> None:
        """Reads the file as a person saved it.

        Rows that are missing after the last saved one were written later, and are put back. Those that are missing
        before it were deleted.
        """
        stat = stat_once_saved(self.path)
        saved = self._format.read(self.path) if self.path.exists() else []
        keys = [(decoded(row.get("original"), self.path.name) or {}).get("key") for row in saved]
        if saved and not any(keys) and self._results:
            raise InputError(
                f"{self.path} was saved without its `original` column, so its rows cannot be told apart. It is left as "
                "it is. Put the column back and repeat the command, or give another --output-path."
            )
        to_retry = {key for key, row in zip(keys, saved) if row.get("error") and not row.get("answer")}
        to_retry = to_retry.intersection(self._keys) - self._results.keys()
        self._rows = [row for key, row in zip(keys, saved) if key not in to_retry]
        present = set(filter(None, keys)) - to_retry
        last = max((index for index, key in enumerate(self._keys) if key in present), default=0)
        deleted = {key for key in self._keys[:last] if self._journal.get(f"line {key}")}
        self._settled = present | (deleted if present else set())
        self._rows += [row for key, row in self._results.items() if key not in self._settled]
        self._stat, self._has_edits = stat, self._has_edits or bool(saved)

    def _write_all(self) -> None:
        self._write(self._format.whole(self._rows), anew=True)

    def _write(self, text: bytes, anew: bool) -> None:
        self._journal.put("finished", None)
        self._journal.put("written", 1)
        for line in () if self._has_edits else text.split(b"\n")[:-1]:
            self._journal.put(digest_of(line), 1)
        if anew:
            with replacing(self.path, durable=False) as scratch:
                scratch.write_bytes(text)
        else:
            with self.path.open("ab") as file:
                file.write(text)
        self._stat, self._is_started = stat_of(self.path), True


class JsonLinesFormat:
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


class CsvFormat:
    """Writes the fields of JSON answers as columns. It keeps the columns, order and delimiter that a person saves."""

    def __init__(self, are_scores: bool) -> None:
        self._are_scores, self._delimiter = are_scores, ","
        unused = ("confidence", "truncated") if are_scores else ()  # a reward model writes no answer of its own
        self._columns = [name for name in (*FIRST, *LAST) if name not in unused]
        self._has_bom = False  # without a byte-order mark, Excel shows é as Ã©

    def row_of(self, result: Mapping[str, Any]) -> Row:
        cells = {**result, "images": paths_cell(result["images"]), "checked": ""}
        answer, confidences = result.get("answer", ""), cells.pop("field_confidence", {})
        fields = field_cells(answer, SCORES * self._are_scores) | per_field_cells(
            "confidence.", answer, confidences, min
        )
        room = len(FIRST) + len(LAST) + MOST_COLUMNS - len(self._columns)
        left_out = [name for name in fields if name not in self._columns][max(room, 0) :]
        return cells | {name: cell for name, cell in fields.items() if name not in left_out}

    def appended(self, row: Row) -> bytes | None:
        """Returns the bytes to append, or None if the row changes the file's first line too."""
        line = self._line(row)
        return line if set(row) <= set(self._columns) and (self._has_bom or line.isascii()) else None

    def whole(self, rows: Sequence[Row]) -> bytes:
        added = dict.fromkeys(name for row in rows for name in row if name not in self._columns)
        place = min((self._columns.index(name) for name in LAST if name in self._columns), default=len(self._columns))
        self._columns[place:place] = added
        text = b"".join([_encoded(csv_line(self._columns, self._delimiter)), *map(self._line, rows)])
        self._has_bom = not text.isascii()
        return codecs.BOM_UTF8 * self._has_bom + text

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
    return DataFile(path, path.name, Reading(ReadOptions(purpose=Purpose.PREDICT), UnusedInputs()))


def _unreadable(where: object, cause: str) -> InputError:
    return InputError(
        f"{where} holds changes that this command did not write and cannot read: {cause}. The file is left as it is. "
        "Correct that line and repeat the command, or give another --output-path."
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # file names can hold lone surrogates
