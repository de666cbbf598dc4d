"""Keeps what a teacher made of each question, in one journal for each teacher. Nothing in it depends on the student.

An entry is appended as soon as it is whole, so a kill loses only those in progress. Unlike the rest of the cache, these
files are never removed to make room: they may have taken a night.
"""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.example import TopLogprobs
from ...errors import TrainingError
from ...system.cache import make_cache_folder
from ...system.files import require_version
from ...system.journal import FORMAT_VERSION as JOURNAL_VERSION
from ...system.journal import Journal, opened_journal

FORMAT_VERSION = 1
FOLDER_NAME = f"teachers-v{FORMAT_VERSION}"


class TeacherAnswer(NamedTuple):
    """Holds an answer's tokens and the teacher's distribution at each, or else how likely it finds each choice."""

    tokens: list[int]  # in the teacher's vocabulary, with the stop token unless the answer reached the limit
    top: TopLogprobs | None = None
    choices: list[float] | None = None  # the log-probability of each, as a whole answer

    def to_entry(self) -> dict[str, Any]:
        if self.top is None:
            return {"choices": self.choices}
        arrays = self.top.tokens.astype("<i4"), self.top.logprobs.astype("<f4")
        return {"tokens": self.tokens, "top": [base64.b64encode(array.tobytes()).decode() for array in arrays]}

    @classmethod
    def of_entry(cls, entry: dict[str, Any]) -> "TeacherAnswer":
        if "choices" in entry:
            return cls([], choices=entry["choices"])
        arrays = (np.frombuffer(base64.b64decode(text), kind) for text, kind in zip(entry["top"], ("<i4", "<f4")))
        return cls(entry["tokens"], TopLogprobs(*(array.reshape(len(entry["tokens"]), -1) for array in arrays)))


def store_file(home: Path, name: str) -> Path:
    """Returns where the answers of the teacher with this digest are kept, in the cache or in a run's folder."""
    return home / FOLDER_NAME / f"{name}.journal"


def read_store(file: Path) -> Journal:
    """Returns what a store holds, even while another run adds to it."""
    if not file.is_file():
        return Journal()
    with file.open("rb") as opened:
        journal = Journal(opened)
    require_version(journal.get("format_version") or JOURNAL_VERSION, JOURNAL_VERSION, file)
    return journal


@contextmanager
def opened_store(file: Path) -> Iterator[Journal]:
    try:
        make_cache_folder(file.parents[1], FOLDER_NAME)
        with opened_journal(file, "asking this teacher, whose answers will serve this run too") as journal:
            yield journal
    except OSError as error:
        raise TrainingError(
            f"The teacher's answers cannot be written to {file} ({error}). If the disk is full, free some of it, and "
            "repeat the command: what is stored is kept. Or give another --cache-dir."
        ) from None
