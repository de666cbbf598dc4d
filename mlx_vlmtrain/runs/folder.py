"""A run's folder: its lock, its record and its metrics. Only files that a run writes are ever removed."""

import fcntl
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import CONFIG_FILE, TERMS_FILE, WEIGHTS_FILE
from ..config import TrainConfig, result_settings
from ..errors import InputError, TrainingError
from ..options import flag
from ..system.console import warn
from ..system.files import read_json, remove_ours, remove_scratch, require_version, write_json
from .checkpoints import Checkpoints, Progress

FORMAT_VERSION = 1
RECORD_FILE, METRICS_FILE, BEST_FOLDER = "run.json", "metrics.jsonl", "best"
_ADAPTER_FILES = (WEIGHTS_FILE, CONFIG_FILE, TERMS_FILE)
REPORT_FILE, PREDICTIONS_FILE = "report.html", "predictions.jsonl"
_RESULT_FILES = (*_ADAPTER_FILES, METRICS_FILE, REPORT_FILE, PREDICTIONS_FILE)
_CLEARING = "clearing"


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Between two runs' identities. A setting that an earlier release lacked has its default."""
    defaults, flags = result_settings(TrainConfig()), vars(TrainConfig())
    found = []
    for name in {**first, **second}:
        old, new = (identity.get(name, defaults.get(name)) for identity in (first, second))
        if old != new:
            found.append(f"{flag(name) if name in flags else f'the {name}'} ({old} against {new})")
    return found


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, Checkpoints(path)
        self.record: dict[str, Any] = {}  # empty until this process has started the run
        self._held = False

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
            except OSError as error:
                raise InputError(
                    f"{self.path} cannot be locked ({error.strerror}). Choose an --output-path on a local disk."
                ) from None
            self._held = True
            yield
        finally:
            self._held = False
            os.close(descriptor)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"The run in {self.path} cannot be written ({error}). If the disk is full, free some of it. "
                "The last checkpoint is whole, and the same command, without --overwrite, continues from it."
            ) from None

    def inspect(self, identity: Mapping[str, Any], overwrite: bool) -> dict[str, Any] | None:
        """The record of the run to continue, if there is one. Changes nothing."""
        record = self._read()
        if overwrite or not record.get("identity"):
            return None
        require_version(record["format_version"], FORMAT_VERSION, self.path / RECORD_FILE)
        if changed := differences(record["identity"], identity):
            raise InputError(
                f"{self.path} holds a run that differs from this one in {', '.join(changed)}. "
                "Choose another --output-path, or replace that run with --overwrite."
            )
        return record

    def _read(self) -> dict[str, Any]:
        """What run.json says, given that everything here which a run would replace is ours."""
        file = self.path / RECORD_FILE
        try:
            record = read_json(file) if file.exists() else {}
        except InputError:
            raise InputError(
                f"{file} is damaged, or is not a run's record. Restore it, or choose another --output-path; "
                "--adapter-path starts a new run from an adapter or checkpoint here."
            ) from None
        ours = {"identity", "status", "format_version"} <= record.keys()
        if not (ours and (record["identity"] or record["status"] == _CLEARING)):
            names = [*([] if ours else [RECORD_FILE]), *_RESULT_FILES, BEST_FOLDER, self.checkpoints.folder.name]
            if foreign := [name for name in names if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} holds {foreign[0]}, which no run of ours wrote and this one would replace. "
                    "Move it, or choose another --output-path."
                )
        return record

    def has_adapter(self) -> bool:
        return all((self.path / name).exists() for name in (WEIGHTS_FILE, CONFIG_FILE))

    def would_replace(self, adapter: Path) -> bool:
        """Whether a run here writes where that adapter's folder or file is."""
        folder, root = (adapter.parent if adapter.is_file() else adapter).resolve(), self.path.resolve()
        return folder in (root, root / BEST_FOLDER) or folder.parent == self.checkpoints.folder.resolve()

    def clear(self) -> None:
        if self._read().get("identity"):
            # One write ends the old run, so that a kill cannot leave part of it to be continued.
            self._write({"identity": None, "status": _CLEARING})
        self.checkpoints.clear()
        remove_ours(self.path / BEST_FOLDER, _ADAPTER_FILES)
        remove_ours(self.path, _RESULT_FILES, and_folder=False)

    def sweep(self) -> None:
        """Removes what a killed run left half written."""
        self.checkpoints.sweep()
        remove_scratch(self.path / BEST_FOLDER, _ADAPTER_FILES)
        remove_scratch(self.path, (RECORD_FILE, *_RESULT_FILES))

    def note(self, **entries: Any) -> None:
        self._write(self.record | entries)
        self.record |= entries

    def note_failure(self, status: str, message: str) -> None:
        """As far as that is possible, since the failure itself is being reported.

        Before the start, a run that is here already keeps its status, and gains only the `error`.
        """
        with suppress(InputError, TrainingError), ExitStack() as stack:
            if not self.record:
                if not self._held:
                    stack.enter_context(self.locked())
                record = self._read()
                if record.get("format_version", FORMAT_VERSION) == FORMAT_VERSION:
                    holds_run = record.get("identity") or record.get("status") == _CLEARING
                    self._write((record if holds_run else {"identity": None, "status": status}) | {"error": message})
            elif self.record["status"] == "running":
                self.note(status=status, error=message)

    def _write(self, record: Mapping[str, Any]) -> None:
        with self.writing():
            write_json(self.path / RECORD_FILE, {**record, "format_version": FORMAT_VERSION})

    def rewind_metrics(self, progress: Progress) -> None:
        """Drops what was logged after a checkpoint, since those steps are about to be made again."""
        with (self.path / METRICS_FILE).open("a+b") as file:
            file.seek(0)
            size, updates = 0, 0
            for line in file:
                try:
                    metrics = json.loads(line)
                    is_update = "val_loss" not in metrics
                    if metrics["step"] > (progress.step if is_update else progress.validated_step):
                        break
                except (ValueError, KeyError, TypeError):  # cut short by a kill or a full disk
                    break
                if line.endswith(b"\n"):
                    size, updates = size + len(line), updates + is_update
            file.truncate(size)
        if updates < progress.step:
            warn(f"{file.name} holds only {updates} of the {progress.step} updates so far. Training is not affected.")

    def log(self, metrics: Mapping[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        with self.writing(), (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def sync_metrics(self) -> None:
        with (self.path / METRICS_FILE).open("ab") as file:
            os.fsync(file.fileno())
