"""A folder for each class, whose name is the answer. It is the last resort, so whatever speaks against it stops it."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ...data.conversation import Place
from ...errors import InputError, RowError
from ...unused_inputs import is_bookkeeping
from ..columns import listed, plain
from ..listing import composed, file_cell, is_picture, shared_start
from ..source import Reading, Table
from .other_tools import EXPORT_ADVICE

_NO_CLASS = re.compile(r"images|imgs?|jpegimages|(batch|part|shard|chunk|fold|images)_?\d+")
_LABEL_FILE = re.compile(r"annot|label|caption|answer|truth|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_LEVEL = re.compile(r"folder_([1-9])")
_MOST_FILES_OPENED = 20


def chosen_level(reading: Reading) -> int | None:
    """From 1, as --columns answer=folder_2 gives it."""
    level = _LEVEL.fullmatch(plain(reading.options.named_column("answer")))
    return int(level[1]) if level else None


def table(
    folders: Mapping[Path, tuple[str, ...]], files: Sequence[Path], home: Path, base: Path, reading: Reading
) -> Table:
    """`folders` has those on the way from `home` to each picture, without any that names a split."""
    depth = shared_start(*set(folders.values()))
    names = {picture: tuple(map(composed, parts[depth:])) for picture, parts in folders.items()}
    level = chosen_level(reading)
    classes = {parts[(level or 1) - 1] for parts in names.values() if len(parts) >= (level or 1)}
    if len(classes) < 2:
        raise InputError(
            f"{home} has images but no answers.{_other_files(folders, files, base)} Fix: add a metadata.csv with the "
            "columns file_name, question and answer; or put a .txt file beside each image; or sort the images into a "
            "folder for each class."
        )
    if level is None:
        _refuse_doubt(set(names.values()), home, _other_files(folders, files, base))
        _refuse_other_labels(list(names), files, base, reading)
    loose, index = RowError("no answer", "the image is in no class's folder", "move it into one"), (level or 1) - 1
    places = (Place(os.path.relpath(picture, base)) for picture in names)
    rows = (
        {**file_cell(picture), "label": parts[index]} if parts[index:] else loose for picture, parts in names.items()
    )
    reading.note("each image's answer is the name of its folder")
    return Table(zip(places, rows), is_classes=True, roles={"answer": None} if level else {})


def _other_files(pictures: Collection[Path], files: Sequence[Path], base: Path) -> str:
    """Returns a sentence that names the files which may hold the answers, if there are any."""
    others = (path for path in files if path not in pictures and not is_picture(path))
    names = [os.path.relpath(path, base) for path in others if not is_bookkeeping("file", path.name)]
    if not names:
        return ""
    return (
        f" These files were not read: {listed(name[-40:] for name in names)}. If one of them lists the answers, give "
        f"it as --data; if they are another tool's, {EXPORT_ADVICE}."
    )


def _refuse_doubt(paths: set[tuple[str, ...]], home: Path, other_files: str) -> None:
    outer = sorted({parts[0] for parts in paths if parts})
    inner = Counter(second for _, second in {parts[:2] for parts in paths if len(parts) > 1})
    repeated = sorted(name for name, count in inner.items() if count > 1)
    if len(repeated) > 1:
        raise InputError(
            f"The classes in {home} could be {listed(outer)}, or the folders inside them: {listed(repeated)}. "
            "Fix: give --columns answer=folder_1 for the outer ones, or answer=folder_2 for the inner."
        )
    if any(_NO_CLASS.fullmatch(plain(name)) for name in outer):
        raise InputError(
            f"{home} has images but no answers: its folders ({listed(outer)}) do not look like classes.{other_files} "
            "Fix: add a table or a .txt file for each image, or give --columns answer=folder_1 if they are."
        )


def _refuse_other_labels(pictures: Sequence[Path], files: Sequence[Path], base: Path, reading: Reading) -> None:
    names = {picture.name.encode(errors="replace") for picture in pictures}
    own = set(pictures)
    others = (path for path in files if not is_picture(path) and path not in own)
    suspects = [path for path in others if _LABEL_FILE.search(os.path.relpath(path, base))]
    for path in filter(Path.is_file, suspects[:_MOST_FILES_OPENED]):
        with path.open("rb") as file:
            words = re.findall(rb"[\w.-]+", file.read(1 << 16))
        if not names.isdisjoint(words):
            name = os.path.relpath(path, base)
            cause = f"{name} names pictures, so it may hold their answers, and folder names would be trained instead"
            reading.unused_inputs.stop(name, cause, "give it as --data if it is a table")
