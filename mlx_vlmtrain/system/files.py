"""This module reads and writes the product's own files, so that a crash never leaves half of one."""

import errno
import fcntl
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError

SCRATCH_PATTERN = ".partial-" + "[0-9a-f]" * 8


def default_cache_dir() -> Path:
    if os.environ.get("MLX_VLMTRAIN_CACHE"):
        return Path(os.environ["MLX_VLMTRAIN_CACHE"])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx_vlmtrain"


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
        os.fsync(descriptor)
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
            folder.rmdir()
