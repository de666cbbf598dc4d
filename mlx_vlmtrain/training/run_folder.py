"""A run's folder: its lock, its record and its metrics. Only files that a run writes are ever removed."""

import fcntl
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import CONFIG_FILE, WEIGHTS_FILE
from ..config import TrainConfig, result_settings
from ..errors import InputError
from ..files import read_json, remove_ours, require_version, write_json
from ..options import flag
from .checkpoints import Checkpoints

FORMAT_VERSION = 1
RECORD_FILE, METRICS_FILE, BEST_FOLDER = "run.json", "metrics.jsonl", "best"
_RESULT_FILES = (WEIGHTS_FILE, CONFIG_FILE, METRICS_FILE)


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Between two runs' identities. A setting that an earlier release lacked has its default."""
    defaults = result_settings(TrainConfig())
    found = []
    for name in {**first, **second}:
        old, new = (identity.get(name, defaults.get(name)) for identity in (first, second))
        if old != new:
            found.append(f"{flag(name) if name in defaults else f'the {name}'} ({old} against {new})")
    return found


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path)
        self.record: dict[str, Any] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock is on the folder itself, and the system drops it when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be a run's folder ({error.strerror}). Choose another --output-path."
            ) from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another run is using {self.path}. Wait for it, or choose another --output-path."
                ) from None
            yield
        finally:
            os.close(descriptor)

    def inspect(self, identity: Mapping[str, Any], overwrite: bool) -> dict[str, Any] | None:
        """The record of the run to continue, if there is one. Changes nothing."""
        file = self.path / RECORD_FILE
        record = read_json(file) if file.exists() else {}
        if "identity" not in record:
            names = (RECORD_FILE, *_RESULT_FILES, BEST_FOLDER, self.checkpoints.folder.name)
            if foreign := [name for name in names if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} holds {foreign[0]}, which no run of ours wrote and this one would replace. "
                    "Move it, or choose another --output-path."
                )
            return None
        if overwrite:
            return None
        require_version(record.get("format_version"), FORMAT_VERSION, file)
        if changed := differences(record["identity"], identity):
            raise InputError(
                f"{self.path} holds a run that differs from this one in {', '.join(changed)}. "
                "Choose another --output-path, or replace that run with --overwrite."
            )
        return record

    def clear(self) -> None:
        if (self.path / RECORD_FILE).exists():
            # If this is cut short, what is left must not pass for a finished run.
            write_json(self.path / RECORD_FILE, read_json(self.path / RECORD_FILE) | {"status": "interrupted"})
        self.checkpoints.clear()
        remove_ours(self.path / BEST_FOLDER, (WEIGHTS_FILE, CONFIG_FILE))
        remove_ours(self.path, _RESULT_FILES, and_folder=False)

    def note(self, **entries: Any) -> None:
        self.record |= entries
        write_json(self.path / RECORD_FILE, {**self.record, "format_version": FORMAT_VERSION})

    def rewind_metrics(self, size: int) -> None:
        """Drops what was logged after a checkpoint, since those steps are about to be made again."""
        with (self.path / METRICS_FILE).open("ab") as file:
            file.truncate(min(size, file.tell()))

    def log(self, metrics: Mapping[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def sync_metrics(self) -> int:
        with (self.path / METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()
