"""Reads and writes the labels file, which is a CSV file that `lora --data` reads as it reads a corrected `predict`'s.

So each row has an `original` cell, by which a person's edits are told from a spreadsheet's own. Any other columns stay.
"""

import codecs
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..data.conversation import Place
from ..errors import InputError, RowError
from ..ingest import Purpose, ReadOptions, values
from ..ingest.columns import plain
from ..ingest.formats import csv_files
from ..ingest.formats.data_file import DataFile
from ..ingest.source import Reading
from ..ingest.splits import POSSIBLE_SPLIT_COLUMNS, row_splits
from ..media.image_sources import ImageSource
from ..media.images import image_source
from ..results import originals
from ..results.cells import LABELS, as_text, csv_line, field_cells, paths_cell, unguarded
from ..results.corrections import Corrections, ResultRow
from ..system.files import replacing, stat_of, sync
from ..unused_inputs import UnusedInputs
from .items import Keys
from .label_columns import OURS, label_columns


@dataclass(frozen=True)
class Label:
    """Holds one row of the file."""

    answer: str | None  # blank if the row has none yet, and None once the row is removed
    cells: dict[str, str]  # `images`, `question`, `split` and the user's own, by column
    revision: int = 0  # of the whole file, when the page last changed this row
    merged: tuple[int, str] | None = None  # the revision and the answer that the file was last seen to have for it

    @property
    def question(self) -> str:
        return self.cells.get("question", "")

    @property
    def split(self) -> str:
        return self.cells.get("split", "")


class Saved(NamedTuple):
    """Holds the file as it was found."""

    labels: dict[str, Label]  # by key
    edited: set[str]  # the keys of rows that may not be as they were written
    revision: int  # that of the file which a spreadsheet opened, to save this one
    are_classes: bool
    warnings: list[str]


class LabelTable:
    """Keeps the columns, their order and the delimiter that a person saves, and each row's line until it changes."""

    def __init__(self, path: Path, keys: Keys, data: Path, options: ReadOptions, fields: Sequence[str] = ()) -> None:
        """`fields` are those of the answer's schema, which a file of the user's may have as columns."""
        self.path, self._keys, self._data, self._fields = path, keys, data, fields
        self._options = ReadOptions(columns=options.columns, encoding=options.encoding, purpose=Purpose.PREDICT)
        self._columns, self._delimiter, self._titles = list(OURS), ",", dict[str, str]()
        self._written: dict[str, Label] = {}  # by key, the label that each of `_lines` was made from
        self._lines: dict[str, bytes] = {}
        self._is_foreign = self._are_classes = False

    def read(self, known: Mapping[str, Label]) -> Saved:
        self._is_foreign = not is_ours(self.path)
        options = self._options if self._is_foreign and not known else ReadOptions(purpose=Purpose.PREDICT)
        reading = Reading(options, UnusedInputs())
        file = DataFile(self.path, self.path.name, reading)
        records = [(where, self._sound(where, row)) for where, row in csv_files.records(file)]
        if not records:
            return Saved({}, set(), 0, False, [])
        found = [row for _, row in records]
        columns = label_columns(found, self.path, not self._is_foreign, self._options.columns, self._fields)
        rows, titles = list(map(columns.renamed, found)), list(found[0])
        self._add_splits(rows, reading)
        results = [ResultRow(dict(row), self.path.name, as_text, is_label=True) for row in rows]
        for row, result in zip(rows, results):
            row |= result.asked()
        keys = self._keys_of([where for where, _ in records], rows, file)
        for key, result in zip(keys, results):
            if key in known and known[key].answer and "revision" not in (result.original or {}):
                result.original = {"answer": known[key].answer, "is_guess": False}  # in place of the one that it lost
        corrections, labels, edited = Corrections(results), {}, set()
        for (where, _), key, row, result in zip(records, keys, rows, results):
            try:
                answer = corrections.answer(result)
            except RowError as error:
                raise _unreadable(where, error) from None
            cells = {
                name: unguarded(row[name]) for name in row if name not in ("answer", "original", *corrections.paths)
            }
            revision = (result.original or {}).get("revision", 0)
            labels[key] = Label(answer, cells, revision, (revision, answer))
            edited |= {key} if not revision or answer != result.written("answer") else set()
        written = [result.original or {} for result in results]
        self._titles = {name: title for title, name in columns.names.items() if name == "images"}
        self._columns = list(dict.fromkeys([*map(columns.names.get, titles, titles), *OURS]))
        self._delimiter, self._written = file.delimiter, {}
        revision = max(own.get("file_revision") or own.get("revision") or 0 for own in written)
        return Saved(
            labels, edited, revision, any(own.get("is_class") for own in written), reading.unused_inputs.warnings()
        )

    def write(
        self, labels: Mapping[str, Label], revision: int, are_classes: bool, check: Callable[[], None]
    ) -> tuple[int, ...]:
        """Replaces the file durably, unless `check` raises at the last moment. It returns the new file's `stat_of`."""
        keys = [key for key, label in labels.items() if label.answer is not None]
        changed = [key for key in keys if self._written.get(key) is not labels[key]]
        names = (
            name for key in changed for name in (*field_cells(labels[key].answer or "", LABELS), *labels[key].cells)
        )
        added = [name for name in dict.fromkeys(names) if name not in self._columns]
        if added or are_classes != self._are_classes:
            place = self._columns.index("answer")
            self._columns[place:place], self._are_classes, self._written, changed = added, are_classes, {}, keys
        for key in changed:
            self._written[key], self._lines[key] = labels[key], self._line(labels[key])
        # The first row also has the file's revision, or a deleted last row would look like one that came later.
        first = [self._line(labels[key], file_revision=revision) for key in keys[:1]]
        header = csv_line([self._titles.get(name, name) for name in self._columns], self._delimiter)
        text = b"".join([header.encode(), *first, *map(self._lines.__getitem__, keys[1:])])
        target, backup = self.path.resolve(), self.path.with_name(f"{self.path.name}.bak")
        if self._is_foreign and target.exists() and not backup.exists():
            shutil.copy2(target, backup)
        with replacing(target, durable=False) as scratch:
            scratch.write_bytes(codecs.BOM_UTF8 * (not text.isascii()) + text)
            if target.exists():
                shutil.copymode(target, scratch)
            sync(scratch)
            stat = stat_of(scratch)
            check()
        self._is_foreign = False
        return stat

    def _line(self, label: Label, **more: int) -> bytes:
        names = [os.path.basename(name) for name in values.image_values(label.cells["images"])]
        original = {"answer": label.answer, "names": names, "is_guess": False, "is_class": self._are_classes}
        # A spreadsheet that saves in a code page loses other characters.
        original |= {name: text for name in ("images", "question") if not (text := label.cells[name]).isascii()}
        cells = label.cells | field_cells(label.answer or "", LABELS) | {"answer": label.answer}
        cells["original"] = originals.encoded(original | {"revision": label.revision} | more)
        return csv_line([cells.get(name) for name in self._columns], self._delimiter).encode(errors="backslashreplace")

    def _sound(self, where: Place, row: dict[str, str] | RowError) -> dict[str, str]:
        if isinstance(row, RowError):
            raise _unreadable(where, row)
        return {unguarded(name): cell for name, cell in row.items()}

    def _add_splits(self, rows: list[dict[str, str]], reading: Reading) -> None:
        """Copies the splits that a file of the user's gives under another title."""
        cells = [{name: row[name] for name in row if plain(name) in POSSIBLE_SPLIT_COLUMNS} for row in rows]
        found = None if "split" in rows[0] else row_splits(cells, self.path.name, reading)
        for row, split in zip(rows, found[1] if found else ()):
            row["split"] = split or ""

    def _keys_of(self, places: Sequence[Place], rows: list[dict[str, str]], file: DataFile) -> list[str]:
        keys: dict[str, None] = {}
        for where, row in zip(places, rows):
            try:
                images = [file.media.source(name) for name in values.image_values(row.get("images"))]
                if images and not any(map(_exists, images)):  # the file may name them from the data's folder
                    inside = [image_source(name, self._data) for name in values.image_values(row["images"])]
                    if all(map(_exists, inside)):
                        images, row["images"] = inside, paths_cell(self._keys.paths(inside))
            except RowError as error:
                raise _unreadable(where, error) from None
            key = self._keys.of(images, unguarded(row.get("question", "")))
            while key in keys:  # a picture's second row, and so on
                key += "+"
            keys[key] = None
        return list(keys)


def is_ours(path: Path) -> bool:
    """Tells whether the page has written this file, whatever has saved it since."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        cells = re.findall(rf"{originals.MARK}\d+:[\w+/=]+", file.read(1 << 18).replace(b"\0", b"").decode("latin-1"))
    return any("revision" in (originals.decoded(cell, path.name) or {}) for cell in cells[:20])


def _exists(image: ImageSource) -> bool:
    return os.path.exists(image.files[0].name)


def _unreadable(where: Place, error: RowError) -> InputError:
    return InputError(f"{where}: {error} Until then the file is left as it is, and no label can be saved.")
