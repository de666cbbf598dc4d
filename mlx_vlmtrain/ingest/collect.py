"""Turns the records of tables into conversations and bad rows, and makes the checks that need all rows at once."""

import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from ..data.conversation import BadRow, Conversation, Place
from ..errors import InputError, NoAnswersError, RowError
from ..media.image_sources import FileImage, Video
from ..system.console import counted, progress
from ..unused_inputs import UnusedInputs, is_bookkeeping
from .column_guesses import check_answer_column, find_image_column, refuse_unread_picture
from .columns import KNOWN, Columns, listed, plain
from .formats import formats_of
from .formats.data_file import RowFormat
from .layouts import choose_layout, fitting_layout
from .layouts.layout import Layout
from .layouts.multiple_choice import Options, with_letters, with_options
from .media_finder import MediaFinder
from .objects import with_names, with_tagged_boxes
from .source import Purpose, Reading, Record, Table, UncheckedRow, Used
from .splits import POSSIBLE_SPLIT_COLUMNS, SPLIT_COLUMNS, row_splits
from .values import has_items, is_blank, native

_SAMPLE_ROWS = 16

Result = Conversation | BadRow
_POINTS_AT_A_PICTURE = re.compile(r"\b(image|photo|picture|shown|pictured|visible|this|these|here|it)\b", re.I)


@dataclass(frozen=True)
class Collected:
    """This holds the result of each record, in the data's order."""

    results: list[Result]
    splits: list[str | None] | None  # the split of each result, if a column gives them
    description: str
    is_classes: bool


@dataclass
class _Schema:
    """A schema holds the rows that have one set of keys, and their layout. The rows of a JSON file may have several."""

    columns: Columns
    layout: Layout | RowError
    objects: str | None  # a column that may fill tags in the text
    spare: list[str]  # the columns that the layout has not taken from the start
    split_columns: list[str]
    blank: list[str]  # spare columns that have held nothing so far
    positions: list[int] = field(default_factory=list)


def collect(name: str, tables: Iterable[Table], reading: Reading) -> Collected:
    """Reads the tables of one split. A table whose first rows fit a RowFormat is rewritten by it first."""
    collector = _Collector(name, reading)
    with progress(desc="Reading rows", unit="row", leave=False, delay=1) as bar:
        for table in tables:
            sample, records = _peek(table.records)
            rows = [row for _, row in sample if isinstance(row, Mapping)]
            form = next((form for form in formats_of(RowFormat) for row in rows if form.fits(row, reading)), None)
            if form:
                sample, records = _peek(form.rewrite(records, table, reading))
            collector.start(table, [row for _, row in sample if isinstance(row, Mapping)])
            for where, row in records:
                collector.add(where, row)
                bar.update()
    return collector.finish()


def _peek(records: Iterable[Record]) -> tuple[list[Record], Iterable[Record]]:
    rest = iter(records)
    sample = list(itertools.islice(rest, _SAMPLE_ROWS))
    return sample, itertools.chain(sample, rest)


class _Collector:
    """A collector is given each table with `start` and its records with `add`. `finish` checks them as a whole."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.chosen, self.trained = dict(reading.options.columns), reading.options.trained_columns
        self.schemas: dict[tuple[Any, ...], _Schema] = {}
        self.results: list[Result] = []
        self._table = Table([])
        self._media = MediaFinder(None, "", reading)
        self._table_starts: list[tuple[str, int]] = []
        self._split_cells: list[Mapping[str, Any] | None] = []
        self._options: dict[int, tuple[Conversation, Options]] = {}
        self._blank_images = _BlankImages(reading)

    def start(self, table: Table, sample: list[Mapping[Any, Any]]) -> None:
        self._table, self._media = table, MediaFinder(table.root, table.name, self.reading)
        self._table_starts.append((table.name, len(self.results)))
        self._blank_images.start_table()
        self.reading.used_roles.update(table.roles)
        self.chosen = {role: column for role, column in (self.chosen | table.roles).items() if column}
        if not self.results:
            rows = [{str(key): cell for key, cell in row.items()} for row in sample]
            self._find_columns(rows)
            if "answer" not in table.roles and not table.is_classes:
                names = dict.fromkeys(name for row in rows for name in row)
                check_answer_column(rows, self._columns(names), self.name, self.reading)

    def add(self, where: Place, row: Any) -> None:
        self._split_cells.append(None)
        try:
            self.results.append(self._conversation(where, row))
        except RowError as error:
            self.results.append(BadRow(where, error.kind, error.cause, error.fix))

    def finish(self) -> Collected:
        if not self.results:
            raise InputError(f"{self.name} has no rows. Fix: give data with at least one example.")
        self._check_columns()
        if self.reading.options.unanswered:
            self._options.clear()
        else:
            self._refuse_stand_ins()
        self._refuse_versions()
        self._blank_images.check(self.results)
        for position, row in with_letters(self._options, self.reading).items():
            self.results[position] = row
        rows = (result for result in self.results if isinstance(result, Conversation))
        if any(isinstance(image.files[0], FileImage) for row in rows for image in row.images):
            self.reading.use(Used.IMAGE_ROOT)
        column, splits = row_splits(self._split_cells, self.name, self.reading) or (None, None)
        schemas = [schema for schema in self.schemas.values() if isinstance(schema.layout, Layout) and schema.positions]
        for schema in schemas:
            schema.columns.taken |= {"split": [column]} if column else {}
            self.reading.used_roles.update(schema.columns.chosen)
            for name in schema.columns.unused:
                if name not in (*schema.blank, *self.reading.options.kept_fields):
                    self.reading.unused_inputs.add("column", name, self.name, self.reading.options.passes_columns)
        return Collected(self.results, splits, self._describe(schemas), self._table.is_classes)

    def _find_columns(self, rows: list[dict[str, Any]]) -> None:
        """Guesses the picture's column and the answer's where their names are unusual.

        Pictures may also be inside messages or text, so the sample is first read on trial, to see whether it has any.
        """
        columns = self._columns(dict.fromkeys(name for row in rows for name in row))
        if not columns.candidates("image"):
            quiet = replace(self.reading.fork(), unused_inputs=UnusedInputs(self.reading.options.ignore))
            trial = _Collector(self.name, quiet)
            trial.chosen, trial._media = self.chosen, MediaFinder(self._table.root, self._table.name, quiet)
            for row in rows:
                trial.add(Place(), row)
            shown = [result.images if isinstance(result, Conversation) else [] for result in trial.results]
            if any(not isinstance(image, Video) for images in shown for image in images):
                return
            unused = list(dict.fromkeys(name for schema in trial.schemas.values() for name in schema.columns.unused))
            videos = columns.candidates("video")
            blind = [
                row for row, own in zip(rows, shown) if not own and not any(has_items(row.get(name)) for name in videos)
            ]
            self.chosen = find_image_column(blind, unused, self._media, self.name) | self.chosen
        columns = self._columns(columns.names)
        has_target = columns.candidates("messages") or fitting_layout(columns)
        has_subject = [*columns.take_all("image"), *columns.take_all("video")]
        if has_subject and not has_target and self.reading.options.guesses_answer:
            others = [name for name in columns.unused if plain(name) not in (*KNOWN, *SPLIT_COLUMNS)]
            others = [name for name in others if not is_bookkeeping("column", name)] or columns.called(
                "class_id", "label_id", "category_id"
            )
            self.chosen |= {"answer": others[0]} if len(others) == 1 else {}  # all that there is to learn

    def _columns(self, names: Iterable[str]) -> Columns:
        return Columns(
            (name for name in names if not self.reading.unused_inputs.is_ignored(name)), self.chosen, self.trained
        )

    def _conversation(self, where: Place, row: Any) -> Conversation:
        if isinstance(row, RowError):
            raise row
        if not isinstance(row, Mapping):
            cause = f"the row is {reprlib.repr(row)}, not an object with named columns"
            raise RowError("not a row", cause, 'write it as {"image": ..., "question": ..., "answer": ...}')
        cells = {str(key): native(cell) for key, cell in row.items()}
        schema, position = self.schemas.get(tuple(cells)) or self._new_schema(tuple(cells)), len(self.results)
        schema.positions.append(position)
        schema.blank = [name for name in schema.blank if is_blank(cells[name])]
        self._split_cells[-1] = {name: cells[name] for name in schema.split_columns}
        layout, taken = schema.layout, schema.columns.taken
        if isinstance(layout, RowError):
            raise layout.with_traceback(None)
        if self._table.class_names and not self.reading.options.unanswered:
            _name_classes(cells, taken, self._table.class_names)
        if self._table.is_sheet and ("image" in taken or layout.video_columns):
            self._blank_images.see(position, cells, [*taken.get("image", ()), *layout.video_columns])
        conversation = layout.read(where, cells, self._media)
        if isinstance(row, UncheckedRow):
            conversation = replace(conversation, is_unchecked=True)
        tagged = with_tagged_boxes(conversation, cells[schema.objects], self.reading) if schema.objects else None
        if tagged and schema.objects:
            conversation, taken["objects"] = tagged, [schema.objects]
        if schema.spare and not conversation.images:
            refuse_unread_picture(cells, schema.spare, any(name in cells for name in taken.get("image", ())))
        if layout.option_columns.names and not conversation.annotation:
            return self._with_options(position, conversation, layout, cells)
        return conversation

    def _with_options(self, position: int, row: Conversation, layout: Layout, cells: dict[str, Any]) -> Conversation:
        if self.reading.options.unanswered and self.reading.options.trained_with_options is False:
            return row
        options = layout.option_columns.of(cells, row.turns[-1])
        shown = with_options(row, options) if options else row
        self.reading.used_options.update([Used.OPTIONS_FOUND], [Used.OPTIONS_SHOWN] * (shown is not row))
        if options and row.is_answered and not row.rejected:
            self._options[position] = shown, options
        return shown

    def _new_schema(self, names: tuple[str, ...]) -> _Schema:
        columns = self._columns(names)
        layout: Layout | RowError
        try:
            layout = choose_layout(columns, self.reading)
        except RowError as error:
            layout = error
        objects, spare = next(iter(columns.called("objects")), None), columns.unused
        is_one_batch = self.reading.options.purpose is Purpose.COLLATE
        split_columns = [] if is_one_batch else columns.called(*POSSIBLE_SPLIT_COLUMNS)
        schema = self.schemas[names] = _Schema(columns, layout, objects, spare, split_columns, blank=spare)
        if self._table.uniform:  # no later row can do better, so there is no need to read them
            self._check_columns()
        return schema

    def _check_columns(self) -> None:
        """Raises if --columns names a column that no row has, or if no row fits any layout."""
        schemas = list(self.schemas.values())
        names = list(dict.fromkeys(name for schema in schemas for name in schema.columns.names))
        missing = Columns(names, self.chosen, self.trained).missing()
        if schemas and missing:
            raise InputError(f"{self.name} has no column {missing[0]!r}. Fix: give --columns one of {listed(names)}.")
        if schemas and all(isinstance(schema.layout, RowError) for schema in schemas):
            commonest = max(schemas, key=lambda schema: len(schema.positions))
            lacks_answers = isinstance(commonest.layout, RowError) and commonest.layout.kind == "no answer"
            raise (NoAnswersError if lacks_answers else InputError)(f"{self.name}: {commonest.layout}")

    def _refuse_stand_ins(self) -> None:
        """Marks as bad the rows that lack the file's answer column, and would train on their `label` or `text`."""
        passed_over = {
            name: schema.columns.taken["answer"][0]
            for schema in self.schemas.values()
            if "answer" in schema.columns.taken and isinstance(schema.layout, Layout)
            for name in schema.columns.unused
        }
        for schema in self.schemas.values():
            answer = schema.columns.taken.get("answer", [""])[0]
            if answer in passed_over:
                cause = f"the row has no {passed_over[answer]!r}, which holds the answer in other rows"
                for i in schema.positions:
                    self.results[i] = BadRow(self.results[i].where, "no answer", cause, "add it, or remove the row")
                    self._options.pop(i, None)
                schema.positions = []

    def _refuse_versions(self) -> None:
        """Raises if numbered files share most of their rows, as exports of one table do and its shards do not."""
        if len(self._table_starts) < 2:
            return
        seen: set[int] = set()
        for (name, start), (_, end) in itertools.pairwise([*self._table_starts, ("", len(self.results))]):
            rows = {
                hash((row.turns, row.annotation)) for row in self.results[start:end] if isinstance(row, Conversation)
            }
            repeats = len(rows & seen)
            if name and repeats > max(min(len(rows), len(seen)) / 2, 2):
                raise InputError(
                    f"{self.name}: {name} repeats {counted(repeats, 'row')} of an earlier file, so they look like "
                    "versions of one table. Fix: give the path of the right one, or each as a --data of its own."
                )
            seen |= rows

    def _describe(self, schemas: list[_Schema]) -> str:
        counts: Counter[str] = Counter()
        for schema in schemas:
            assert isinstance(schema.layout, Layout)
            counts[schema.layout.describe()] += len(schema.positions)
        unused = dict.fromkeys(name for schema in schemas for name in schema.columns.unused)
        parts = [f"{text} in {counted(n, 'row')}" if len(counts) > 1 else text for text, n in counts.most_common(5)]
        fate = "for the rewards" if self.reading.options.passes_columns else "unused columns"
        parts += [f"{fate}: {listed(unused)}"] if unused else []
        return "; ".join([*parts, *self.reading.notes]) or "no readable row"


def _name_classes(cells: dict[str, Any], taken: Mapping[str, list[str]], names: Mapping[str, Sequence[str]]) -> None:
    """Replaces the ClassLabel ids in a row's answer and boxes with their names."""
    for column in taken.get("answer", ()):
        if column in names:
            cells[column] = _class_name(cells.get(column), names[column])
    for column in (*taken.get("boxes", ()), *taken.get("labels", ())):
        cells[column] = with_names(cells.get(column), column, names)


def _class_name(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):  # several labels that all apply
        return ", ".join(str(_class_name(item, names)) for item in value)
    if not isinstance(value, int):
        return value
    if not 0 <= value < len(names):
        raise RowError("no answer", f"the class id {value} has no name", "label the row, or use a split with labels")
    return names[value]


class _BlankImages:
    """Handles a sheet's blank picture cells. Each means a row of text alone, or is what a merged cell has left."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._above: dict[str, Any] = {}
        self._filled: list[int] = []  # positions of rows
        self._blank: list[int] = []

    def start_table(self) -> None:
        self._above = {}

    def see(self, position: int, cells: dict[str, Any], columns: Sequence[str]) -> None:
        """Takes note of a row, and fills its picture cells from the row above if the user has said to."""
        if not all(is_blank(cells.get(name)) for name in columns):
            self._above = {name: cells.get(name) for name in columns}
            self._filled.append(position)
        elif self._above and self._reading.use(Used.BLANK_IMAGES) == "above":
            cells.update(self._above)
        elif self._above and not self._reading.options.blank_images:
            self._blank.append(position)

    def check(self, results: Sequence[Conversation | BadRow]) -> None:
        """Raises if the blank cells look like merged ones, and otherwise warns that their rows are text alone."""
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
