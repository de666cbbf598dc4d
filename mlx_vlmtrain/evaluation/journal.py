"""Results that outlive a kill, so that the same command need not compute them again."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mlx.utils import tree_flatten

from ..errors import InputError
from ..loader import LoadedModel
from ..models.feature_store import digest_arrays
from ..system.files import require_version

FORMAT_VERSION = 1


class Journal:
    """A line for each result, only ever appended. With no file, it is kept in memory alone."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file
        self._entries: dict[str, Any] = {}
        for line in file or ():
            with suppress(ValueError, TypeError):  # a line that was cut short costs its own result
                key, value = json.loads(line)
                self._entries[key] = value

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def put(self, key: str, value: Any) -> None:
        self._entries[key] = value
        if self._file:
            self._file.write(b"\n" + json.dumps([key, value]).encode())  # the break first, for the same reason
            self._file.flush()

    def clear(self) -> None:
        self._entries.clear()
        if self._file:
            self._file.truncate(0)
        self.put("format_version", FORMAT_VERSION)


@contextmanager
def opened_journal(path: Path | None, work: str) -> Iterator[Journal]:
    """`work` is for the message, if another process is at it."""
    if path is None:
        yield Journal()
        return
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is {work}. Wait for it, or stop it.") from None
        file.seek(0)
        journal = Journal(file)
        if journal.get("format_version") is None:
            journal.clear()
        require_version(journal.get("format_version"), FORMAT_VERSION, path)
        yield journal


def model_digest(model: LoadedModel) -> str:
    """Of the weights in memory, which a user's own loop may have changed."""
    network = model.engine.network
    scales = [getattr(part, "scale", None) for part in network.modules()]
    weights = digest_arrays(array for _, array in sorted(tree_flatten(network.parameters())))
    return f"{weights} {sum(scale for scale in scales if isinstance(scale, float)):g}"
