"""Which files of a folder with no table are its rows, where it holds pictures, PDFs and clips together."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..unused_inputs import first_few, is_bookkeeping
from .formats import sidecars
from .kinds import kind_named
from .listing import is_picture
from .source import Reading

LIVE_PHOTO_ADVICE = "Live Photos give only their pictures. To use such a clip, name it itself"
_LIVE_PHOTOS = {".mov": (".heic", ".heif", ".jpg", ".jpeg"), ".mp4": (".heic",)}  # the stills of each kind of clip


def row_files(files: Sequence[Path], base: Path, reading: Reading) -> list[Path]:
    """A PDF or a clip among pictures is a stray, unless only such files have answers, or none are needed."""
    pictures, others = list(filter(is_picture, files)), clips_and_documents(files)
    if not others:
        return pictures
    options, live = reading.options, live_clips(files)
    wanted = set(others) - set(live)
    are_strays = options.sampled or _have_answers(pictures, files) or not _have_answers(list(wanted), files)
    if pictures and are_strays and not options.unanswered:
        how = "leave the pictures out, as in --ignore '*" + pictures[0].suffix + "'"
        name_left_out(
            others,
            base,
            f"Beside pictures, clips and PDFs are no rows. To use them, list every file in a metadata.csv, or {how}",
            reading,
        )
        return pictures
    name_left_out(live, base, LIVE_PHOTO_ADVICE, reading)
    wanted.update(pictures)
    return [path for path in files if path in wanted]


def clips_and_documents(files: Sequence[Path]) -> list[Path]:
    others = (path for path in files if kind_named(path.suffix) in ("document", "video"))
    return [path for path in others if not is_bookkeeping("file", path.name) or path.suffix.lower() != ".pdf"]


def live_clips(files: Sequence[Path]) -> list[Path]:
    stills = {(path.parent, path.stem, path.suffix.lower()) for path in files}
    return [
        path
        for path in files
        if any((path.parent, path.stem, suffix) in stills for suffix in _LIVE_PHOTOS.get(path.suffix.lower(), ()))
    ]


def name_left_out(paths: Sequence[Path], base: Path, why: str, reading: Reading) -> None:
    names = [name for path in paths if not reading.unused_inputs.is_ignored(name := os.path.relpath(path, base))]
    if names:
        reading.unused_inputs.remark(f"Left out: {first_few([repr(name[-40:]) for name in names])}. {why}.")


def _have_answers(subjects: Sequence[Path], files: Sequence[Path]) -> bool:
    """In the names of their folders, or in a file each."""
    if len({path.parent for path in subjects}) > 1:
        return True
    paired = (path for pairs in sidecars.pair_up(files, subjects).values() for path in pairs.values())
    return any(path.suffix.lower() in sidecars.READABLE for path in paired)
