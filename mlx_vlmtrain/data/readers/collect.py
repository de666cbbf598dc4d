"""Runs the rows of tables through their layouts, and sorts them into good and bad."""

import itertools
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ...errors import InputError, RowError
from ...system.console import counted, progress
from ..conversation import BadRow, Conversation, Place
from ..media.image_sources import FileImage
from .columns import Columns, listed
from .layouts import choose_layout
from .layouts.detection import with_tagged_boxes
from .layouts.layout import Layout
from .layouts.objects import with_names
from .source import IMAGE_SUFFIXES, Reading, Record, Source, Table
from .values import native

_SAMPLE_ROWS = 8


@dataclass
class _Shape:
    """The rows that have one set of keys. JSON rows need not agree, so no schema is taken from the first."""

    columns: Columns
    layout: Layout | RowError
    objects: str | None = None  # a column that may fill tags in the text
    positions: list[int] = field(default_factory=list)


def collect(name: str, tables: Iterable[Table], reading: Reading) -> Source:
    collector = _Collector(name, reading)
    with progress(desc="Reading rows", unit="row", leave=False, delay=1) as bar:
        for table in tables:
            records = iter(table.records)
            sample = list(itertools.islice(records, _SAMPLE_ROWS))
            if not collector.results:
                collector.find_image_column(sample, table)
            for where, row in itertools.chain(sample, records):
                collector.add(where, row, table)
                bar.update()
    return collector.source()


class _Collector:
    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        options = reading.options
        self.chosen, self.trained = dict(options.columns), options.trained_columns
        self.shapes: dict[tuple[str, ...], _Shape] = {}
        self.results: list[Conversation | BadRow] = []
        self.image_root = Path(options.image_root).expanduser() if options.image_root else None

    def find_image_column(self, sample: list[Record], table: Table) -> None:
        """An image column with an unusual name is found by its cells, or the model would train blind."""
        trial = _Collector(self.name, self.reading)
        rows = [row for _, row in sample if isinstance(row, Mapping)]
        if any(Columns(map(str, row), self.chosen, self.trained).candidates("image") for row in rows):
            return
        for row in rows:
            trial.add(Place(), row, Table([], table.root))
        if any(isinstance(result, Conversation) and result.images for result in trial.results):
            return
        unused = {name for shape in trial.shapes.values() for name in shape.columns.unused}
        found = sorted({key for row in rows for key, cell in row.items() if key in unused and _is_image(cell)})
        if len(found) > 1:
            raise self._unclear_images(found)
        if found:
            self.chosen["image"] = found[0]

    def add(self, where: Place, row: Any, table: Table) -> None:
        try:
            if isinstance(row, RowError):
                raise row
            if not isinstance(row, Mapping):
                cause = f"the row is {reprlib.repr(row)}, not an object with named columns"
                raise RowError("not a row", cause, 'write it as {"image": ..., "question": ..., "answer": ...}')
            cells = {str(key): native(cell) for key, cell in row.items()}
            shape = self.shapes.get(tuple(cells)) or self._new_shape(tuple(cells), table.uniform)
            shape.positions.append(len(self.results))
            if isinstance(shape.layout, RowError):
                raise shape.layout.with_traceback(None)
            for column in shape.columns.taken.get("answer", ()):
                if column in table.class_names:
                    cells[column] = _class_name(cells.get(column), table.class_names[column])
            for column in (*shape.columns.taken.get("boxes", ()), *shape.columns.taken.get("labels", ())):
                cells[column] = with_names(cells.get(column), column, table.class_names)
            conversation = shape.layout.read(where, cells, self.image_root or table.root)
            if shape.objects:
                tagged = with_tagged_boxes(conversation, cells[shape.objects], self.reading)
                if tagged:
                    conversation, shape.columns.taken["objects"] = tagged, [shape.objects]
            self.results.append(conversation)
        except RowError as error:
            self.results.append(BadRow(where, error.kind, error.cause, error.fix))

    def _new_shape(self, names: tuple[str, ...], uniform: bool) -> _Shape:
        columns = Columns(names, self.chosen, self.trained)
        try:
            layout = choose_layout(columns, self.reading)
            shape = _Shape(columns, layout, next(iter(columns.called("objects")), None))
        except RowError as error:
            shape = _Shape(columns, error)
        self.shapes[names] = shape
        if uniform:  # no later row can do better, so there is no need to read them
            self._check_columns()
        return shape

    def _check_columns(self) -> None:
        shapes = list(self.shapes.values())
        names = list(dict.fromkeys(name for shape in shapes for name in shape.columns.names))
        missing = Columns(names, self.chosen, self.trained).missing()
        if shapes and missing:
            raise InputError(f"{self.name} has no column {missing[0]!r}. Fix: give --columns one of {listed(names)}.")
        if shapes and all(isinstance(shape.layout, RowError) for shape in shapes):
            commonest = max(shapes, key=lambda shape: len(shape.positions))
            raise InputError(f"{self.name}: {commonest.layout}")

    def _refuse_stand_ins(self) -> None:
        """A row that lacks the file's answer column must not be trained on its `label` or `text` instead."""
        passed_over = {
            name: shape.columns.taken["answer"][0]
            for shape in self.shapes.values()
            if "answer" in shape.columns.taken and isinstance(shape.layout, Layout)
            for name in shape.columns.unused
        }
        for shape in self.shapes.values():
            answer = shape.columns.taken.get("answer", [""])[0]
            if answer in passed_over:
                cause = f"the row has no {passed_over[answer]!r}, which holds the answer in other rows"
                for i in shape.positions:
                    self.results[i] = BadRow(self.results[i].where, "no answer", cause, "add it, or remove the row")
                shape.positions = []

    def source(self) -> Source:
        if not self.results:
            raise InputError(f"{self.name} has no rows. Fix: give data with at least one example.")
        self._check_columns()
        self._refuse_stand_ins()
        rows = [result for result in self.results if isinstance(result, Conversation)]
        has_image_column = any("image" in shape.columns.taken for shape in self.shapes.values())
        if not has_image_column and not any(row.images for row in rows):
            found = sorted({name for row in rows for name, cell in row.fields.items() if _is_image(cell)})
            if found:
                raise self._unclear_images(found)
        bad = [result for result in self.results if isinstance(result, BadRow)]
        if any(isinstance(image, FileImage) for row in rows for image in row.images):
            self.reading.use("image_root")
        files, used_options = tuple(dict.fromkeys(self.reading.files)), frozenset(self.reading.used_options)
        return Source(self.name, self._describe(), rows, bad, files=files, used_options=used_options)

    def _describe(self) -> str:
        counts: Counter[str] = Counter()
        unused: dict[str, None] = {}
        for shape in self.shapes.values():
            if isinstance(shape.layout, Layout) and shape.positions:
                counts[shape.layout.describe()] += len(shape.positions)
                unused.update(dict.fromkeys(shape.columns.unused))
        parts = [f"{text} in {counted(n, 'row')}" if len(counts) > 1 else text for text, n in counts.most_common(5)]
        parts += [f"unused columns: {listed(unused)}"] if unused else []
        return "; ".join([*parts, *dict.fromkeys(self.reading.notes)]) or "no readable row"

    def _unclear_images(self, names: list[str]) -> InputError:
        return InputError(
            f"{self.name} has no column named 'image', but there seem to be images in {listed(names)}. "
            f"Fix: pass --columns image={names[0]}" + (f", or image={'+'.join(names)} for all." if names[1:] else ".")
        )


def _is_image(cell: Any) -> bool:
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(cell, str | os.PathLike):
        text = str(cell).strip().lower()
        return text.startswith("data:image/") or text.partition("?")[0].endswith(IMAGE_SUFFIXES)
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"})


def _class_name(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):  # several labels that all apply
        return ", ".join(str(_class_name(item, names)) for item in value)
    if not isinstance(value, int):
        return value
    if not 0 <= value < len(names):
        raise RowError("no answer", f"the class id {value} has no name", "label the row, or use a split with labels")
    return names[value]
