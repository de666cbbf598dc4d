"""Opens an adapter as part of a run, which tells whether it is whole and current, and how it was trained."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import AdapterFiles, find_adapter, read_head, read_part
from ..config import StrPath
from ..errors import InputError
from ..migrations import missing_base_digest, missing_reading_settings
from ..models.tensors import read_tensors
from ..system.console import warn
from ..system.files import BEST_FOLDER, CHECKPOINTS_FOLDER, CONFIG_FILE, RECORD_FILE, TERMS_FILE, WEIGHTS_FILE
from .checkpoints import Checkpoints, holds_adapter
from .record import FINAL, RunRecord, read_record


def run_of(adapter: Path) -> tuple[Path, RunRecord] | None:
    """Returns the folder and record of the run that an adapter belongs to, as its result, best/ or a checkpoint."""
    adapter = adapter.resolve()
    levels = 2 if adapter.parent.name == CHECKPOINTS_FOLDER else 1 if adapter.name == BEST_FOLDER else 0
    for folder in (adapter, *adapter.parents[:levels]):
        try:
            record = read_record(folder / RECORD_FILE)
        except InputError:
            warn(f"{folder / RECORD_FILE} cannot be read, so what it says of this adapter is left out.")
            return None
        if record and record.identity:
            return folder, record
    return None


def open_adapter(path: StrPath, flag: str = "--adapter-path") -> AdapterFiles:
    """Finds an adapter. For a run that did not finish, it warns, and gives the newest one."""
    given = Path(path).expanduser()
    folder = given.parent if given.is_file() else given
    home, record = run_of(folder) or (None, None)
    if record and home == folder.resolve() and record.status not in FINAL:
        status = "is running, or was killed" if record.status == "running" else f"has the status {record.status!r}"
        latest = Checkpoints(folder).newest_whole()
        if latest and not holds_adapter(latest, folder / WEIGHTS_FILE):  # a kill came between the two writes
            path = latest
        elif not (folder / CONFIG_FILE).exists():
            raise InputError(f"The run in {folder} {status}, and has not written its adapter. Repeat its command.")
        which = f"that of its last checkpoint, {latest}" if latest else "not the final one"
        warn(f"The run in {folder} {status}, so its adapter is {which}. Repeat its command to finish it.")
    files = find_adapter(path, flag)
    if record and record.identity:
        return _with_metadata(files, missing_base_digest(vars(files.metadata), record.identity))
    return files


def with_run_settings(files: AdapterFiles) -> AdapterFiles:
    """Adds how the adapter's data was read, if only the record of its run says that."""
    run = None if files.metadata.algorithm else run_of(files.folder)
    return _with_metadata(files, missing_reading_settings(run[1].config)) if run else files


def _with_metadata(files: AdapterFiles, fields: Mapping[str, Any]) -> AdapterFiles:
    return replace(files, metadata=replace(files.metadata, **fields))


def damage_of(folder: Path) -> str | None:
    """Returns why the adapter in `folder` cannot be read, or None if it can."""
    try:
        files = find_adapter(folder)
        read_tensors(files.weights_file)
        read_part(folder / TERMS_FILE)
        if files.metadata.is_reward_model:
            read_head(folder)
    except InputError as error:
        return str(error).partition(". ")[0]
    return None
