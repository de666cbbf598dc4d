"""An export's folder appears whole or not at all, and never takes the place of anything."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError
from ..system.files import scratch_name


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose contents are at `path` after a clean exit."""
    # An empty folder is filled, not replaced: it may be a mount point, or a shell's working directory.
    name = scratch_name()
    created: list[Path] = []
    try:
        _require_free(path)
        scratch = (path if path.exists() else path.parent) / name
        created = [parent for parent in scratch.parents if not parent.exists()]
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another --output-path.") from None
    try:
        yield scratch
        _require_free(path, name)  # an export takes minutes
        if path.exists():
            for file in sorted(scratch.iterdir(), key=lambda file: file.name.endswith("config.json")):
                file.rename(path / file.name)
        else:
            scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for parent in created:
            with suppress(OSError):  # it holds the finished export
                parent.rmdir()


def _require_free(path: Path, ours: str = "") -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give --output-path a new or empty folder.")
    # Finder leaves .DS_Store in any folder that it has shown.
    held = sorted(file.name for file in path.iterdir() if file.name not in (ours, ".DS_Store"))
    if held:
        raise InputError(
            f"{path} already holds {held[0]}, and an export never writes over anything. "
            "Give --output-path a new or empty folder."
        )
