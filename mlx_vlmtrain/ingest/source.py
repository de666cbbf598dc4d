"""Defines the options for reading, the tables that pass from formats to layouts, and the Source that comes out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..data.conversation import BadRow, Conversation, Place
from ..errors import DoubtError, InputError, RowError
from ..unused_inputs import UnusedInputs
from .columns import KNOWN, NAMES, plain
from .values import check_text


@dataclass(frozen=True)
class ReadOptions:
    """These options say how to read one source of data. Most have a flag of the same name."""

    columns: Mapping[str, str] = field(default_factory=dict)  # role -> column name
    prompt: str | None = None  # the question of rows that have none
    system: str | None = None  # the system message of rows that have none
    image_root: str | Path | None = None
    subset: str | None = None
    split: str | None = None
    preferences: bool = False  # rows must be pairs; otherwise they must not be
    only_scored: bool = False  # either kind will do, and a pair gives its chosen side
    either_kind: bool = False  # either kind will do, and a pair keeps both sides
    box_format: str | None = None
    box_frame: str | None = None
    encoding: str | None = None
    ignore: Sequence[str] = ()
    list_answers: str | None = None
    blank_images: str | None = None
    first_option: int | None = None
    kept_fields: Sequence[str] = ()  # columns that a row keeps whatever their size
    every_row: bool = False  # whatever split a column puts it in
    unanswered: bool = False  # rows are only to be answered, so their own answers are optional, and not read
    sampled: bool = False  # the model writes the answers, so a row's own is optional, and only a reference
    judged: bool = False  # by a reward model, which is shown the last answer without its reasoning
    guesses_answer: bool = True  # a lone column of unknown name, beside a picture, is the answer
    passes_columns: bool = False  # to a user's reward function, so rows keep them all
    is_trusted: bool = False  # a run has begun on this data, so doubts about its meaning are settled
    unpack_dir: Path | None = None
    inherits_box_format: bool = False  # from an adapter, whose data may have been another
    trained_prompt: str | None = None  # a starting adapter's, for rows with no question that are not of boxes
    # How an adapter's run read its data. Each holds where this data has that column or subset, and none is given above.
    trained_columns: Mapping[str, str] = field(default_factory=dict)
    trained_subset: str | None = None
    trained_with_options: bool | None = None  # which a row with no answer cannot bear out

    def __post_init__(self) -> None:
        for role, column in self.columns.items():
            if role not in NAMES:
                raise InputError(f"--columns has the unknown role {role!r}. Fix: use one of {', '.join(NAMES)}.")
            if not isinstance(column, str) or not column.strip():
                raise InputError(f"--columns names no column for {role}. Fix: write {role}=NAME.")

    def check(self) -> None:
        """Raises if a text, the image root or the encoding cannot be used."""
        for flag, text in (("--prompt", self.prompt), ("--system", self.system)):
            try:
                check_text(text or "")
            except RowError as error:
                raise InputError(f"{flag}: {error}") from None
        if self.image_root and not os.path.isdir(os.path.expanduser(self.image_root)):
            raise InputError(f"--image-root {self.image_root} is not a folder. Fix: give the folder of the images.")
        try:
            "text".encode(self.encoding or "utf-8")  # codecs.lookup would also accept base64 and zip
        except (LookupError, ValueError):
            fix = "give a name that Python knows, such as utf-8, cp1252 or shift_jis"
            raise InputError(f"--encoding {self.encoding} is not a text encoding. Fix: {fix}.") from None

    @property
    def needs_answers(self) -> bool:
        return not (self.unanswered or self.sampled)

    def named_column(self, role: str) -> str | None:
        return self.columns.get(role) or self.trained_columns.get(role)

    def known_columns(self) -> frozenset[str]:
        """Returns the plain names by which a header or a row is recognised."""
        named = [*self.columns.values(), *self.trained_columns.values()]
        return KNOWN | {plain(part) for column in named for part in (column, *column.split("+"))}


@dataclass
class Source:
    """A source holds the conversations and the bad rows of one split, and says how they were read."""

    name: str
    description: str  # the layout and columns that were chosen
    rows: list[Conversation]
    bad: list[BadRow]
    validation: "Source | None" = None
    files: tuple[Path, ...] = ()  # the files that were read, apart from pictures
    used_options: frozenset[str] = frozenset()  # those of ReadOptions that some row needed, by name
    unused_inputs: UnusedInputs = field(default_factory=UnusedInputs, compare=False)  # shared with `validation`
    is_classes: bool = False  # its answers are the names of folders


@dataclass
class Reading:
    """A reading holds the options for one source, and records what reading it has touched so far."""

    options: ReadOptions
    unused_inputs: UnusedInputs
    folder: Path | None = None  # the folder that was given as the data
    repository: Path | None = None  # the local copy of a hub dataset
    pictures: set[str] = field(default_factory=set)  # the paths that rows have named
    files: list[Path] = field(default_factory=list)
    used_options: set[str] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)  # the phrases of the description, in order

    def fork(self) -> "Reading":
        """Returns a copy that records its files, options and notes apart from this one, as each split needs."""
        return replace(self, files=list(self.files), used_options=set(self.used_options), notes=dict(self.notes))

    def note(self, text: str) -> None:
        """Adds a phrase to the data's description."""
        self.notes[text] = None

    def doubt(self, message: str) -> None:
        """Raises DoubtError, unless the data's meaning is settled or its answers are not needed."""
        if not (self.options.is_trusted or self.options.unanswered):
            raise DoubtError(message)

    def use(self, option: str) -> Any:
        """Returns an option's value, and records that it made a difference."""
        self.used_options.add(option)
        return getattr(self.options, option)

    def prompt(self) -> str | None:
        return self.use("prompt") or self.use("trained_prompt")


class UncheckedRow(dict[str, Any]):
    """A format gives a row this type if its answer is a model's guess that no person has checked."""


Record = tuple[Place, Any]  # a row, or the RowError that says why it could not be parsed
ClassNames = dict[str, list[str]]  # by column, or by `column.key` inside one


@dataclass
class Table:
    """A table holds the records of one file or object."""

    records: Iterable[Record]
    root: Path | None = None  # where relative image paths start
    uniform: bool = False  # every row has the same columns
    class_names: ClassNames = field(default_factory=dict)
    name: str = ""  # the name of its file
    is_sheet: bool = False  # its cells may once have been merged
    is_classes: bool = False  # its answers are the names of folders
    # Columns that the format has chosen, by role, before its first record. None takes back what --columns gave.
    roles: dict[str, str | None] = field(default_factory=dict)


def numbered(rows: Iterable[Any], file: str) -> Iterator[Record]:
    return ((Place(file, row=number), row) for number, row in enumerate(rows, 1))
