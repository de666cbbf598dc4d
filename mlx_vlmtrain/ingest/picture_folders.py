"""Reads a folder of pictures, PDFs or clips that has no table: which split each is in, and where its answer is."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from ..data.conversation import Place
from ..errors import InputError, NoAnswersError, RowError
from ..unused_inputs import first_few, is_bookkeeping
from . import sidecars
from .columns import listed, plain
from .formats import formats_of, without_masks
from .formats.data_file import SidecarFormat
from .formats.other_tools import EXPORT_ADVICE
from .kinds import kind_named
from .listing import composed, file_cell, is_picture, shared_start
from .source import Reading, Table
from .splits import WHOLE, Splits, split_folders, split_kind

LIVE_PHOTO_ADVICE = "Live Photos give only their pictures. To use such a clip, name it itself"
_LIVE_PHOTOS = {".mov": (".heic", ".heif", ".jpg", ".jpeg"), ".mp4": (".heic",)}  # the stills of each kind of clip
_NO_CLASS = re.compile(r"images|imgs?|jpegimages|(batch|part|shard|chunk|fold|images)_?\d+")
_LABEL_FILE = re.compile(r"annot|label|caption|answer|truth|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_LEVEL = re.compile(r"folder_([1-9])")
_MOST_FILES_OPENED = 20


class PictureFolder:
    """A picture folder takes its answers from sidecar files, or as a last resort from the names of class folders."""

    def __init__(self, folder: Path, files: Sequence[Path], base: Path, search: Reading) -> None:
        files = without_masks(files)
        self._folder, self._files, self._base, self._search = folder, files, base, search
        subjects = _row_files(files, base, search)
        self._folders = {path: path.parts[len(folder.parts) : -1] for path in subjects}
        self._level = _chosen_level(search)
        sets = {} if self._level else sidecars.pair_up(files, subjects)
        if search.options.unanswered:  # only whole rows have anything to ask
            sets = {name: pairs for name, pairs in sets.items() if sidecars.are_rows(pairs, search)}
        self._pairs, self._role = sidecars.choose_set(sets, folder, search)

    def splits(self) -> Splits:
        if not self._folders:
            raise InputError(
                f"{self._folder} holds no images, PDFs or videos, and no JSONL, JSON, CSV, TSV, Excel or Parquet file. "
                "Fix: give the folder that does."
            )
        if self._search.options.unanswered and not self._search.options.split:
            return {WHOLE: partial(self._table, self._folders)}
        by_split = self._by_lists() or self._by_folders()
        return {split: partial(self._table, pictures) for split, pictures in by_split.items()}

    def table(self, reading: Reading) -> Table:
        """Returns one table of all the pictures, for files whose split is known already."""
        self.splits()
        return self._table(self._folders, reading)[0]

    def _table(self, pictures: dict[Path, tuple[str, ...]], reading: Reading) -> list[Table]:
        if any(picture in self._pairs for picture in pictures):
            return [sidecars.table(list(pictures), self._pairs, self._role, self._files, self._base, reading)]
        if reading.options.unanswered or (reading.options.sampled and len(set(pictures.values())) == 1):
            return [Table((Place(os.path.relpath(path, self._base)), file_cell(path)) for path in pictures)]
        home = Path(os.path.commonpath([picture.parent for picture in pictures]))
        return [_class_table(pictures, self._files, home, self._base, reading)]

    def _by_lists(self) -> dict[str, dict[Path, tuple[str, ...]]]:
        """Returns the pictures of each split, if a sidecar format keeps lists of them."""
        found = (form.listed_splits(self._files, self._search) for form in formats_of(SidecarFormat) if self._pairs)
        lists = next(filter(None, found), {})
        pictures = {composed(key): path for path in self._folders for key in (path.stem, path.name)}
        pictures |= {composed(key): path for path in self._pairs for key in (path.stem, path.name)}
        for split, stems in lists.items():
            missing = sorted(stems - pictures.keys())
            if missing and split_kind(split) != "test":
                cause = f"{self._folder}: ImageSets lists {missing[0]!r} for {split}, and there is no such picture"
                self._search.unused_inputs.stop("ImageSets", cause, "add it, or take it off the list")
        return {
            split: {pictures[stem]: () for stem in sorted(stems & pictures.keys())} for split, stems in lists.items()
        }

    def _by_folders(self) -> dict[str, dict[Path, tuple[str, ...]]]:
        """Returns each split's pictures. Its folder may be at any depth: train/cat, images/train or cat/train."""
        inner: dict[tuple[str, ...], set[str]] = {}
        for parts in set(self._folders.values()):
            for depth, name in enumerate(parts):
                inner.setdefault(parts[:depth], set()).add(name)
        splits = {parent: self._splits_among(parent, names) for parent, names in inner.items()}
        by_split: dict[str, dict[Path, tuple[str, ...]]] = {}
        for picture, parts in self._folders.items():
            depth = next((depth for depth in range(len(parts)) if splits[parts[:depth]]), len(parts))
            if depth == len(parts):
                by_split.setdefault(WHOLE, {})[picture] = parts
            elif parts[depth] in splits[parts[:depth]]:  # a folder beside the splits is named as unused
                split = splits[parts[:depth]][parts[depth]]
                by_split.setdefault(split, {})[picture] = parts[:depth] + parts[depth + 1 :]
        if len(by_split) > 1:
            self._refuse_strays(
                [path for path, parts in by_split.pop(WHOLE, {}).items() if parts or path in self._pairs]
            )
        return by_split

    def _splits_among(self, parent: tuple[str, ...], names: set[str]) -> dict[str, str]:
        found = split_folders(names)
        if len(found) == len(names) or len({split_kind(split) for split in found.values()}) > 1:
            return found
        # `train` beside `bus` and `car` is a class, if it holds what they hold.
        trains = [name for name, split in found.items() if split_kind(split) == "train"]
        others = {self._contents((*parent, name)) for name in names - found.keys()}
        return found if trains and self._contents((*parent, trains[0])) not in others else {}

    def _contents(self, folder: tuple[str, ...]) -> str:
        own = {path: parts for path, parts in self._folders.items() if parts[: len(folder)] == folder}
        if any(path in self._pairs for path in own):
            return "answers"
        return "classes" if len(set(own.values())) > 1 else "pictures"

    def _refuse_strays(self, pictures: list[Path]) -> None:
        if pictures:
            name = os.path.relpath(pictures[0].parent if self._folders[pictures[0]] else pictures[0], self._base)
            cause = f"{name} is in no split, though other pictures in {self._folder} are"
            self._search.unused_inputs.stop(name, cause, "move it into one")


def _row_files(files: Sequence[Path], base: Path, reading: Reading) -> list[Path]:
    """Returns the files that are rows.

    PDFs and clips among pictures are left out, unless only they have answers, or no answers are needed.
    """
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
    """Returns the clips that are the moving half of a Live Photo."""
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
    """Returns whether these files have answers, in the names of their folders or in a sidecar each."""
    if len({path.parent for path in subjects}) > 1:
        return True
    paired = (path for pairs in sidecars.pair_up(files, subjects).values() for path in pairs.values())
    return any(path.suffix.lower() in sidecars.readable_suffixes() for path in paired)


def _chosen_level(reading: Reading) -> int | None:
    """Returns the level of the class folders, from 1, if it is given as in --columns answer=folder_2."""
    level = _LEVEL.fullmatch(plain(reading.options.named_column("answer")))
    return int(level[1]) if level else None


def _class_table(
    folders: Mapping[Path, tuple[str, ...]], files: Sequence[Path], home: Path, base: Path, reading: Reading
) -> Table:
    """Returns a table in which each picture's answer is its folder's name. Whatever speaks against that stops it.

    `folders` has those on the way from `home` to each picture, without any that names a split.
    """
    depth = shared_start(*set(folders.values()))
    names = {picture: tuple(map(composed, parts[depth:])) for picture, parts in folders.items()}
    level = _chosen_level(reading)
    classes = {parts[(level or 1) - 1] for parts in names.values() if len(parts) >= (level or 1)}
    if len(classes) < 2:
        raise NoAnswersError(
            f"{home} has images but no answers.{_other_files(folders, files, base)} Fix: add a metadata.csv with the "
            "columns file_name, question and answer; or put a .txt file beside each image; or sort the images into a "
            "folder for each class; or label them with `mlx-vlmtrain review`; or have a larger model answer, with "
            "--algorithm distill --teacher MODEL."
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
    """Raises if the classes could be either of two levels, or if the folders are not named like classes."""
    outer = sorted({parts[0] for parts in paths if parts})
    inner = Counter(second for _, second in {parts[:2] for parts in paths if len(parts) > 1})
    repeated = sorted(name for name, count in inner.items() if count > 1)
    if len(repeated) > 1:
        raise InputError(
            f"The classes in {home} could be {listed(outer)}, or the folders inside them: {listed(repeated)}. "
            "Fix: give --columns answer=folder_1 for the outer ones, or answer=folder_2 for the inner."
        )
    if any(_NO_CLASS.fullmatch(plain(name)) for name in outer):
        raise NoAnswersError(
            f"{home} has images but no answers: its folders ({listed(outer)}) do not look like classes.{other_files} "
            "Fix: add a table or a .txt file for each image, or give --columns answer=folder_1 if they are."
        )


def _refuse_other_labels(pictures: Sequence[Path], files: Sequence[Path], base: Path, reading: Reading) -> None:
    """Raises if a file that is named like labels mentions the pictures, since it may hold their real answers."""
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
