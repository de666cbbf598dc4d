"""Names what lies in the data's folder and was not read."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..unused_inputs import UnusedInputs
from .formats.voc import without_masks
from .kinds import kind_named
from .listing import composed, entries, files_under
from .mixed_folders import live_clips
from .splits import kind_of, split_folders, split_in


def name_unused(
    folder: Path, used: Iterable[str | Path], unread_splits: Collection[str], unused_inputs: UnusedInputs
) -> None:
    """The files of `unread_splits` are known, and so are files like those in use, which may be theirs."""
    top = composed(os.path.abspath(folder))
    files = {composed(os.path.abspath(path)) for path in used}
    holders = {str(parent) for own in {os.path.dirname(path) for path in files} for parent in (own, *Path(own).parents)}
    unread = {kind_of(split) or split for split in unread_splits}
    theirs = {"picture", *map(kind_named, {os.path.splitext(path)[1] for path in files})} - {None} if unread else set()

    def unused(here: Path) -> Iterator[Path]:
        with suppress(PermissionError):
            paths = entries(here)
            splits = split_folders([path.name for path in paths])
            for path in paths:
                split = splits.get(path.name) or split_in(path.name.partition(".")[0]) or path.name
                full = composed(path)
                if full in files or (kind_of(split) or split) in unread or kind_named(path.suffix) in theirs:
                    continue
                yield from unused(path) if full in holders else [path]

    if top in holders:
        for path in unused(Path(os.path.abspath(folder))):
            unused_inputs.add("file", os.path.relpath(path, folder) + "/" * path.is_dir(), folder)


def unlisted_pictures(folder: Path, used: Collection[str], unused_inputs: UnusedInputs) -> list[Path]:
    """Returns the folder's other files of the kinds that its rows name."""
    kinds, named = {kind_named(path) for path in used} - {None}, {composed(os.path.abspath(path)) for path in used}
    files = without_masks(files_under(folder, lambda path: not unused_inputs.is_ignored(os.path.relpath(path, folder))))
    named.update(composed(os.path.abspath(path)) for path in live_clips(files))
    return [path for path in files if kind_named(path.suffix) in kinds and composed(os.path.abspath(path)) not in named]
