"""Checkpoints: whole or absent. Each is an adapter folder, with what continues the run beside it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from ..adapters.adapter_file import CONFIG_FILE, WEIGHTS_FILE, save_tensors
from ..console import warn
from ..errors import InputError
from ..files import read_json, remove_ours, replacing, require_version, write_json
from ..models.tensors import Tensors, read_tensors

FORMAT_VERSION = 1
STATE_FILE, TENSORS_FILE = "state.json", "state.safetensors"
_CHECKED_FILES = (WEIGHTS_FILE, CONFIG_FILE, TENSORS_FILE)


@dataclass
class Progress:
    """With the tensors, all of a run's state: the plan, the schedule and dropout are functions of seed and step."""

    step: int = 0
    validated_step: int = 0
    loss: float | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    skipped_in_a_row: int = 0
    metrics_bytes: int = 0


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def save(self, progress: Progress, tensors: Tensors, save_adapter: Callable[[Path], None], keep: int) -> Path:
        scratch, final = self.folder / ".partial", self.folder / f"step-{progress.step:06d}"
        try:
            save_adapter(scratch)
            with replacing(scratch / TENSORS_FILE) as file:
                save_tensors(file, tensors)
            state = {"progress": asdict(progress), "checksums": _checksums(scratch, asdict(progress))}
            write_json(scratch / STATE_FILE, {"format_version": FORMAT_VERSION, **state})
            if final.exists():  # saved before at this step, so all but the state are the same, unless damaged
                for name in (*_CHECKED_FILES, STATE_FILE):
                    (scratch / name).replace(final / name)
            else:
                scratch.rename(final)
            _sync(self.folder)
        finally:
            _remove(scratch)
        for old in self.folders()[:-keep]:
            _remove(old)
        return final

    def latest(self) -> tuple[Progress, Tensors] | None:
        """The newest that is whole. Damaged ones after it are removed, since the run writes those steps again."""
        folders = self.folders()
        for index, folder in reversed(list(enumerate(folders))):
            if progress := _verified(folder):
                for damaged in folders[index + 1 :]:
                    _remove(damaged)
                return progress, read_tensors(folder / TENSORS_FILE)
            warn(f"The checkpoint {folder} is damaged. Going back to {folders[index - 1] if index else 'the start'}.")
        self.clear()
        return None

    def folders(self) -> list[Path]:
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        ours = [path for path in found if any((path / name).exists() for name in (STATE_FILE, *_CHECKED_FILES))]
        return sorted(ours, key=lambda path: int(path.name[5:]))

    def clear(self) -> None:
        for folder in (*self.folders(), self.folder / ".partial"):
            _remove(folder)


def _verified(folder: Path) -> Progress | None:
    try:
        state = read_json(folder / STATE_FILE)
    except InputError:
        return None
    if isinstance(state.get("format_version"), int):
        require_version(state["format_version"], FORMAT_VERSION, folder / STATE_FILE)
    with suppress(OSError, KeyError, TypeError):
        if state["checksums"] == _checksums(folder, state["progress"]):
            return Progress(**state["progress"])
    return None


def _checksums(folder: Path, progress: dict[str, object]) -> dict[str, str]:
    sums = {"progress": xxhash.xxh3_64_hexdigest(repr(sorted(progress.items())).encode())}
    for name in _CHECKED_FILES:
        digest = xxhash.xxh3_64()
        with (folder / name).open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
        sums[name] = digest.hexdigest()
    return sums


def _remove(folder: Path) -> None:
    remove_ours(folder, (STATE_FILE, *_CHECKED_FILES))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
