"""The file of results. It grows a row at a time, and whatever a person saves into it meanwhile is kept."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..results.originals import decoded, journal_key
from ..system.files import replacing
from ..system.journal import Journal, digest_of, is_as_written
from .result_files import CsvFile, JsonLines, Row

SUFFIXES = (".jsonl", ".csv")
_SAVING_SECONDS = 0.2  # for which a file must be still before it is read, since a save takes several writes


class Output:
    """The journal knows each line that was written, so it tells a file of ours from one that has been edited."""

    def __init__(self, path: Path, journal: Journal, keys: Sequence[str], are_scores: bool) -> None:
        """`keys` are those of the rows, in their order."""
        self.path, self._journal, self._keys = path, journal, keys
        self._file = CsvFile(are_scores) if path.suffix.lower() == ".csv" else JsonLines()
        self._results: dict[str, Row] = {}  # that this command has given
        self._rows: list[Row] = []  # that the file holds
        self._settled: set[str] = set()  # the keys of rows that a person has saved or deleted
        self._state: tuple[int, ...] | None = None  # of the file, after the last write
        self._is_started = self._has_edits = False

    def continue_from_file(self) -> None:
        """Takes in the edits of an unfinished file. Any other file that differs from what was written is refused."""
        self._state = _state_of(self.path) or None  # it may be saved while the model loads
        if not self.path.exists() or is_as_written(self.path, self._journal):
            return
        if self._journal.get("written"):
            self._take_in_edits()
        # A sheet that was opened during the run, and saved after it, lacks the last rows.
        lacks_rows = isinstance(self._file, CsvFile) and self._keys[-1] not in self._settled
        if not self._settled or (self._journal.get("finished") and not lacks_rows):
            raise InputError(
                f"{self.path} holds changes or lines that this command did not write, and they would be lost. "
                "Give another --output-path, or --overwrite."
            )

    def add(self, key: str, result: Mapping[str, Any]) -> None:
        row = self._results[key] = self._file.row_of(result)
        if self._is_changed():
            self._take_in_edits()
            self._write_all()
        elif key not in self._settled:
            self._rows.append(row)
            if text := self._is_started and self._file.appended(row):
                self._write(text, anew=False)
            else:
                self._write_all()
        if "answer" in result:
            self._journal.put(f"line {key}", 1)
            self._journal.put(journal_key(result), result["original"])

    def finish(self) -> None:
        if self._is_changed():
            self._take_in_edits()
            self._write_all()
        if not self._has_edits:  # a file with edits is the user's data, and has to stay known as that
            self._journal.put("finished", digest_of(self._file.whole(self._rows)))

    def _is_changed(self) -> bool:
        return self._state is not None and _state_of(self.path) != self._state

    def _take_in_edits(self) -> None:
        """Rows that are missing after the last one that was saved were written later. Those before it were deleted."""
        state = None
        while state != (state := _state_of(self.path)):
            time.sleep(_SAVING_SECONDS)
        saved = self._file.read(self.path) if self.path.exists() else []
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
        self._state, self._has_edits = state, self._has_edits or bool(saved)

    def _write_all(self) -> None:
        self._write(self._file.whole(self._rows), anew=True)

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
        self._state, self._is_started = _state_of(self.path), True


def _state_of(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
