"""Defines the options for reading, the tables that pass from formats to layouts, and the Source that comes out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Any

from ..data.conversation import BadRow, Conversation, Place
from ..errors import DoubtError, InputError, RowError
from ..unused_inputs import UnusedInputs
from .columns import KNOWN, NAMES, plain
from .values import check_text


class RowKind(Enum):
    """This says what the algorithm learns from, much as TRL's dataset types do."""

    SUPERVISED = auto()  # rows with an answer
    PREFERENCE = auto()  # pairs of a chosen and a rejected answer
    REWARD = auto()  # pairs for a reward model, which is shown the last answer without its reasoning
    PROMPT_ONLY = auto()  # the model samples the answers, so a row's own is optional, and only a reference


class Purpose(Enum):
    """This says what is about to be done with the rows. Only training refuses those of the wrong RowKind."""

    TRAIN = auto()
    EVALUATE = auto()  # a pair gives its chosen side
    COLLATE = auto()  # each record becomes a row of one batch, with its own answers, whatever split it is in
    PREDICT = auto()  # the rows are only to be answered, so their own answers are optional
    JUDGE = auto()  # a reward model scores the rows' own answers


class Used(StrEnum):
    """Each of these is something that made a difference to some row. Most are fields of ReadOptions, by value."""

    PROMPT = auto()
    SYSTEM = auto()
    IMAGE_ROOT = auto()
    SUBSET = auto()
    BOX_FORMAT = auto()
    BOX_FRAME = auto()
    ENCODING = auto()
    LIST_ANSWERS = auto()
    BLANK_IMAGES = auto()
    FIRST_OPTION = auto()
    TRAINED_PROMPT = auto()
    OPTIONS_FOUND = auto()  # a row has columns that could be the options of a multiple choice
    OPTIONS_SHOWN = auto()  # such options were added to a row's question


@dataclass(frozen=True)
class ReadOptions:
    """These options say how to read one source of data."""

    # The user's settings, under their names in TrainConfig.
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> column name
    prompt: str | None = None  # the question of rows that have none
    system: str | None = None  # the system message of rows that have none
    image_root: str | Path | None = None
    subset: str | None = None
    split: str | None = None
    box_format: str | None = None
    box_frame: str | None = None
    encoding: str | None = None
    ignore: Sequence[str] = ()
    list_answers: str | None = None
    blank_images: str | None = None
    first_option: int | None = None

    # What the caller needs of the rows.
    row_kind: RowKind = RowKind.SUPERVISED
    purpose: Purpose = Purpose.TRAIN
    kept_fields: Sequence[str] = ()  # columns that a row keeps whatever their size
    passes_columns: bool = False  # a user's reward function gets the columns, so rows keep them all
    guesses_answer: bool = True  # a lone column of unknown name, beside a picture, is the answer
    is_trusted: bool = False  # a run has begun on this data, so doubts about its meaning are settled
    unpack_dir: Path | None = None

    # How an adapter's run read its data. Each holds where this data has a use for it, and nothing is given above.
    trained_prompt: str | None = None  # is asked in rows that have no question and no boxes
    trained_columns: Mapping[str, str] = field(default_factory=dict)
    trained_subset: str | None = None
    trained_with_options: bool | None = None  # whether options were shown, which a row with no answer cannot tell
    inherits_box_format: bool = False  # `box_format` was given for other data, so this data may contradict it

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
    def unanswered(self) -> bool:
        return self.purpose is Purpose.PREDICT

    @property
    def sampled(self) -> bool:
        return self.row_kind is RowKind.PROMPT_ONLY and self.purpose not in (Purpose.COLLATE, Purpose.JUDGE)

    @property
    def needs_answers(self) -> bool:
        return not (self.unanswered or self.sampled)

    @property
    def wants_pairs(self) -> bool:
        return self.row_kind in (RowKind.PREFERENCE, RowKind.REWARD)

    @property
    def drops_rejected(self) -> bool:
        return self.purpose is Purpose.EVALUATE or not self.needs_answers

    @property
    def drops_reasoning(self) -> bool:
        return self.row_kind is RowKind.REWARD or self.purpose is Purpose.JUDGE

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
    used_options: frozenset[Used] = frozenset()
    used_roles: frozenset[str] = frozenset()  # the roles for which some row took a column that was named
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
    used_options: set[Used] = field(default_factory=set)
    used_roles: set[str] = field(default_factory=set)
    notes: dict[str, None] = field(default_factory=dict)  # the phrases of the description, in order

    def fork(self) -> "Reading":
        """Returns a copy that records its files, options and notes apart from this one, as each split needs."""
        options, roles = set(self.used_options), set(self.used_roles)
        return replace(self, files=list(self.files), used_options=options, used_roles=roles, notes=dict(self.notes))

    def note(self, text: str) -> None:
        """Adds a phrase to the data's description."""
        self.notes[text] = None

    def doubt(self, message: str) -> None:
        """Raises DoubtError, unless the data's meaning is settled or its answers are not needed."""
        if not (self.options.is_trusted or self.options.unanswered):
            raise DoubtError(message)

    def use(self, option: Used) -> Any:
        """Returns an option's value, and records that it made a difference."""
        self.used_options.add(option)
        return getattr(self.options, option)

    def prompt(self) -> str | None:
        return self.use(Used.PROMPT) or self.use(Used.TRAINED_PROMPT)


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
