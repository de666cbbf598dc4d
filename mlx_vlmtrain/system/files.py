"""This module names, reads and writes the product's own files. A crash never leaves half of one."""

import errno
import fcntl
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError

WEIGHTS_FILE, CONFIG_FILE = "adapters.safetensors", "adapter_config.json"
TERMS_FILE = "terms.safetensors"  # the parameters of users' loss terms, if there are any
HEAD_FILE = "reward_head.safetensors"  # a reward model's head
PROBE_FILE = "probe.safetensors"  # a probe that is written into the projector
TRAINED_ON_FILE = "trained_on.json"
ADAPTER_FILES = (WEIGHTS_FILE, CONFIG_FILE, TERMS_FILE, HEAD_FILE, PROBE_FILE, TRAINED_ON_FILE)

RECORD_FILE, METRICS_FILE = "run.json", "metrics.jsonl"
REPORT_FILE, PREDICTIONS_FILE = "report.html", "predictions.jsonl"
BASELINES_FILE = "baselines.safetensors"  # the linear probe that scores of classes are shown beside
TEACHER_FILE = "teacher_answers.json"  # to the held-out rows, which the student's agreement is taken with
BEST_FOLDER, CHECKPOINTS_FOLDER = "best", "checkpoints"
RESULT_FILES = (*ADAPTER_FILES, METRICS_FILE, REPORT_FILE, PREDICTIONS_FILE, BASELINES_FILE, TEACHER_FILE)

EVALUATION_FILE = "evaluate-predictions.jsonl"  # beside the adapter; PREDICTIONS_FILE belongs to the run's report
COMPARISON_FILE = "evaluate-against.jsonl"
SUSPECTS_PAGE, SUSPECTS_TABLE = "suspects.html", "suspects.csv"

EXPORT_FILE = "mlx_vlmtrain.json"  # records how an exported model is to be prompted
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
GGUF_FILE, GGUF_VISION_FILE = "model.gguf", "mmproj.gguf"


def journal_of(output: Path) -> Path:
    """Returns where `predict` keeps the answers that it continues from."""
    return output.with_name(f".{output.name}.journal")


SCRATCH_PATTERN = ".partial-" + "[0-9a-f]" * 8
SAVING_SECONDS = 0.2  # a file must be unchanged this long before it is read, since a save takes several writes


def default_cache_dir() -> Path:
    if os.environ.get("MLX_VLMTRAIN_CACHE"):
        return Path(os.environ["MLX_VLMTRAIN_CACHE"])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx_vlmtrain"


def is_macos_metadata(name: str) -> bool:
    """Says whether macOS adds a file of this name by itself.

    The Finder leaves its view settings and a folder's icon. On exFAT and on shares, the attributes of each file `x` are
    in a file `._x`, which macOS moves and removes with it.
    """
    return name.startswith("._") or name in (".DS_Store", "Icon\r")


def contents(folder: Path) -> list[Path]:
    """Returns what a folder holds, in order, without the files that macOS adds."""
    return sorted(path for path in folder.iterdir() if not is_macos_metadata(path.name))


def scratch_name() -> str:
    return f".partial-{uuid.uuid4().hex[:8]}"


def sync(path: Path) -> None:
    """Waits until a file or folder is on the disk. On macOS, fsync leaves it in the drive's own cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:  # some file systems lack it, such as a network's
                if error.errno in (errno.EIO, errno.ENOSPC):  # a second try could hide a write that was lost
                    raise
        try:
            os.fsync(descriptor)
        except OSError as error:  # some shares cannot sync a folder
            if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` at the end, so no reader sees half a file."""
    scratch = path.with_name(f"{scratch_name()}-{path.name}")
    try:
        yield scratch
        if durable:
            sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def stat_of(path: Path) -> tuple[int, ...]:
    """Returns what changes whenever a file is saved, or nothing if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def stat_once_saved(path: Path, known: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Returns a file's `stat_of` once it has stopped changing. If that is the `known` one, it does not wait."""
    while (stat := stat_of(path)) != known:
        known = stat
        time.sleep(SAVING_SECONDS)
    return stat


def finite(value: Any) -> Any:
    """Returns `value` with None in place of each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}. Restore the file, or download it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object. Restore the file, or download it again.")
    return value


def require_version(found: object, supported: int, path: Path) -> None:
    """Raises unless a stored file's format version is one that this release reads."""
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise InputError(
            f"{path} has format version {found}; this release reads up to {supported}. Upgrade mlx_vlmtrain."
        )


def is_same_file(first: Path, second: Path) -> bool:
    """Says whether two paths name one existing file, even through a link or in another case on a Mac's disk."""
    return first.exists() and second.exists() and first.samefile(second)


def check_output(output: Path, inputs: Iterable[Path], name: str) -> None:
    """Refuses an output that cannot be written, or would replace an input. `name` is the flag that gave it."""
    if output.is_dir() or not output.parent.is_dir():
        cause = "is a folder" if output.is_dir() else "is in a folder that does not exist"
        raise InputError(f"{output} {cause}. Give {name} a file in a folder that exists.")
    if output.exists() and any(is_same_file(output, file) for file in inputs):
        raise InputError(f"{output} is also an input, and would be replaced. Give {name} another file.")


def remove_scratch(folder: Path, names: Iterable[str]) -> None:
    """Removes the scratch copies of the named files that a killed process left."""
    for name in names:
        for file in folder.glob(f"{SCRATCH_PATTERN}-{name}*"):  # MLX writes under a longer name first, and renames
            file.unlink(missing_ok=True)


def remove_ours(folder: Path, names: Sequence[str], and_folder: bool = True) -> None:
    """Removes the named files and their leftover scratch copies, then the folder if nothing else is in it."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    remove_scratch(folder, names)
    if and_folder:
        with suppress(OSError):
            if not contents(folder):
                for file in folder.iterdir():
                    file.unlink(missing_ok=True)
                folder.rmdir()
