"""Results that outlive a kill, so that the same command need not compute them again."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from ..errors import InputError
from .files import journal_of, require_version

FORMAT_VERSION = 1


class Journal:
    """A line for each result, only ever appended. With no file, it is kept in memory alone."""

    def __init__(self, file: IO[bytes] | None = None, is_optional: bool = False) -> None:
        """The work does not fail for want of a file that `is_optional`."""
        self._file, self._forgiven = file, (OSError,) if is_optional else ()
        self._entries: dict[str, Any] = {}
        for line in file.read().splitlines() if file else ():
            with suppress(ValueError, TypeError):  # a line that was cut short costs its own result
                key, value = json.loads(line)
                self._entries[key] = value

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def values(self) -> list[Any]:
        return list(self._entries.values())

    def keys(self, prefix: str) -> list[str]:
        return [key for key, value in self._entries.items() if value and key.startswith(prefix)]

    def put(self, key: str, value: Any) -> None:
        if self._file and self._entries.get(key) != value:
            with suppress(*self._forgiven):
                self._file.write(b"\n" + json.dumps([key, value]).encode())  # the break first, for the same reason
        self._entries[key] = value

    def clear(self) -> None:
        self._entries.clear()
        if self._file:
            self._file.truncate(0)
        self.put("format_version", FORMAT_VERSION)


@contextmanager
def opened_journal(path: Path | None, work: str, is_optional: bool = False) -> Iterator[Journal]:
    """`work` is for the message, if another process is at it."""
    with ExitStack() as stack:
        file = None
        with suppress(*[OSError] * is_optional):
            file = stack.enter_context(path.open("a+b", buffering=0)) if path else None
        if path is None or file is None:
            yield Journal()
            return
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is {work}. Wait for it, or stop it.") from None
        file.seek(0)
        journal = Journal(file, is_optional)
        if journal.get("format_version") is None:
            journal.clear()
        require_version(journal.get("format_version"), FORMAT_VERSION, path)
        yield journal


def digest_of(text: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(text)


def is_as_written(output: Path, journal: Journal) -> bool:
    """Whether `predict` wrote all that the file holds. Its journal knows each line, and at the end the whole."""
    text = output.read_bytes()
    if journal.get("finished"):
        return digest_of(text) == journal.get("finished")
    *lines, last = text.split(b"\n")
    may_be_torn = journal.get("written") and not last.rstrip().endswith((b'"', b"}"))  # by a kill, within a line
    return bool(may_be_torn or not last) and all(journal.get(digest_of(line)) for line in lines)


def is_predicted(path: Path) -> bool:
    """A file of answers that someone has corrected is their data, and no longer our output."""
    journal = read_journal(path) if path.is_file() else None
    return journal is not None and is_as_written(path, journal)


def read_journal(output: Path) -> Journal | None:
    """Returns that of an output file, to be read alone."""
    if not journal_of(output).is_file():
        return None
    with journal_of(output).open("rb") as file:
        return Journal(file)
