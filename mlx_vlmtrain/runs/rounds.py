"""Keeps track of a run's rounds. Each update trains into a new folder beside the last, whose record names that one."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..system.files import RECORD_FILE
from .record import FINAL, RunRecord, read_record


class Round(NamedTuple):
    folder: Path
    record: RunRecord

    @classmethod
    def at(cls, folder: Path) -> "Round | None":
        record = read_record(folder / RECORD_FILE)
        return cls(folder, record) if record and record.identity else None

    @property
    def is_finished(self) -> bool:
        return self.record.status in FINAL

    @property
    def previous(self) -> "Round | None":
        """Is the round that this one updates, if that is still there."""
        link = self.record.previous
        found = Round.at(Path(os.path.normpath(self.folder.resolve() / link["path"]))) if link else None
        return found if found and found.record.id == link["id"] else None

    def link_from(self, folder: Path) -> dict[str, str]:
        """Returns `previous` for the record in `folder`. It is relative, so that the rounds can move together."""
        return {"id": self.record.id, "path": os.path.relpath(self.folder.resolve(), folder.resolve())}

    def updates(self) -> list["Round"]:
        """Returns the rounds beside it that update it, the latest last."""
        numbered, found = self.folder.resolve().parent.glob(f"{glob.escape(self._name()[0])}-*/"), []
        for folder in sorted(numbered, key=lambda folder: (len(folder.name), folder.name)):
            with suppress(InputError):  # another run's damage is no concern of this one's
                other = Round.at(self._sibling(folder.name))
                found += [other] if other and other.record.previous.get("id") == self.record.id else []
        return found

    def with_later_rounds(self) -> list["Round"]:
        """Returns this round, and each finished one that follows from it."""
        finished = [other for other in self.updates() if other.is_finished]
        return [self, *(finished[-1].with_later_rounds() if finished else ())]

    def free_folder(self) -> Path:
        name, number = self._name()
        folders: Iterator[Path] = (self._sibling(f"{name}-{later}") for later in count(number + 1))
        return next(folder for folder in folders if not folder.exists())

    def _sibling(self, name: str) -> Path:
        is_plain = self.folder.name == self.folder.resolve().name  # and not "." or a link
        return (self.folder if is_plain else self.folder.resolve()).with_name(name)

    def _name(self) -> tuple[str, int]:
        """Returns the first round's name and this one's number. A first round's name may end with any number."""
        name = self.folder.resolve().name
        numbered = re.fullmatch(r"(.+)-(\d+)", name) if self.record.previous else None
        return (numbered[1], int(numbered[2])) if numbered else (name, 1)
