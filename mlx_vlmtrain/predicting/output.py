"""The file of results. It grows a row at a time, and is written again from the start when a run continues."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..system.files import replacing
from ..system.journal import Journal, digest_of, is_as_written
from .tables import cells_of, columns_with, csv_line

SUFFIXES = (".jsonl", ".csv")


class Output:
    """The journal knows each line that was written, so a file with other lines is not ours to replace."""

    def __init__(self, path: Path, journal: Journal, are_scores: bool) -> None:
        self.path, self._journal, self._are_scores = path, journal, are_scores
        self._is_table = path.suffix.lower() == ".csv"
        self._rows: list[dict[str, Any]] = []
        self._header, self._columns = b"", list[str]()
        self._is_started = False

    def require_ours(self) -> None:
        if self.path.exists() and not is_as_written(self.path, self._journal):
            raise InputError(
                f"{self.path} holds changes or lines that this command did not write, and they would be lost. "
                "Give another --output-path, or --overwrite."
            )

    def finish(self) -> None:
        self._journal.put("finished", digest_of(self.path.read_bytes()))

    def add(self, result: Mapping[str, Any]) -> None:
        if not self._is_table:
            return self._write(_encoded(json.dumps(result, ensure_ascii=False) + "\n"), not self._is_started)
        self._rows.append(cells_of(result))
        self._columns = columns_with(self._columns, self._rows[-1], self._are_scores)
        line, header = self._line(self._rows[-1]), _encoded(csv_line(self._columns))
        if self._header.startswith(codecs.BOM_UTF8) or not (header + line).isascii():
            header = codecs.BOM_UTF8 + header  # without it, Excel shows é as Ã©
        if header == self._header:
            return self._write(line, anew=False)
        self._header = header
        self._write(b"".join([header, *map(self._line, self._rows)]), anew=True)

    def _line(self, cells: Mapping[str, Any]) -> bytes:
        return _encoded(csv_line([cells.get(name) for name in self._columns]))

    def _write(self, text: bytes, anew: bool) -> None:
        self._journal.put("finished", None)
        for key in ("written", *map(digest_of, text.split(b"\n")[:-1])):
            self._journal.put(key, 1)
        if anew:
            with replacing(self.path, durable=False) as scratch:
                scratch.write_bytes(text)
        else:
            with self.path.open("ab") as file:
                file.write(text)
        self._is_started = True


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # file names can hold lone surrogates
