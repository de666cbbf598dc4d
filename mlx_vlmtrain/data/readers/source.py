"""What goes into a reader, what passes between its halves, and what comes out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError, RowError
from ..conversation import BadRow, Conversation
from .columns import NAMES


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> column name
    prompt: str | None = None  # the question of rows that have none
    system: str | None = None  # the system message of rows that have none
    image_root: str | Path | None = None
    subset: str | None = None
    split: str | None = None
    preferences: bool = False  # rows must be pairs; otherwise they must not be
    only_scored: bool = False  # either kind will do, and a pair gives its chosen side
    box_format: str | None = None
    box_frame: str | None = None
    encoding: str | None = None
    either_kind: bool = False
    trained_prompt: str | None = None
    # How an adapter's run read its data. Each holds where this data has that column or subset, and none is given above.
    trained_columns: Mapping[str, str] = field(default_factory=dict)
    trained_subset: str | None = None

    def __post_init__(self) -> None:
        for role, column in self.columns.items():
            if role not in NAMES:
                raise InputError(f"--columns has the unknown role {role!r}. Fix: use one of {', '.join(NAMES)}.")
            if not isinstance(column, str) or not column.strip():
                raise InputError(f"--columns names no column for {role}. Fix: write {role}=NAME.")


@dataclass
class Source:
    name: str
    description: str  # the layout and columns that were chosen
    rows: list[Conversation]
    bad: list[BadRow]
    validation: "Source | None" = None
    files: tuple[Path, ...] = ()  # that were read, the pictures aside
    used_options: frozenset[str] = frozenset()  # those of ReadOptions that some row needed, by name


Record = tuple[str, Any | RowError]  # where it is, and the row or the reason that it could not be parsed


@dataclass
class Table:
    """Raw rows from one file or object. Formats make tables, and layouts give their columns a meaning."""

    records: Iterable[Record]
    root: Path | None = None  # where relative image paths start
    notes: list[str] = field(default_factory=list)  # for the description; may grow while records are read
    uniform: bool = False  # every row has the same columns
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column
