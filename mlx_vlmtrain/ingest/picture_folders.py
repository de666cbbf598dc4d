"""Folders of pictures, PDFs or clips with no table: which split each is in, and where its answer is."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..data.conversation import Place
from ..errors import InputError
from .formats import class_folders, sidecars, voc
from .listing import composed, file_cell
from .mixed_folders import row_files
from .source import Reading, Table
from .splits import WHOLE, Splits, kind_of, split_folders


class PictureFolder:
    def __init__(self, folder: Path, files: Sequence[Path], base: Path, finding: Reading) -> None:
        files = voc.without_masks(files)
        self._folder, self._files, self._base, self._finding = folder, files, base, finding
        subjects = row_files(files, base, finding)
        self._folders = {path: path.parts[len(folder.parts) : -1] for path in subjects}
        self._level = class_folders.chosen_level(finding)
        sets = {} if self._level else sidecars.pair_up(files, subjects)
        if finding.options.unanswered:  # only whole rows have anything to ask
            sets = {name: pairs for name, pairs in sets.items() if sidecars.are_rows(pairs, finding)}
        self._pairs, self._role = sidecars.choose_set(sets, folder, finding)

    def splits(self) -> Splits:
        if not self._folders:
            raise InputError(
                f"{self._folder} holds no images, PDFs or videos, and no JSONL, JSON, CSV, TSV, Excel or Parquet file. "
                "Fix: give the folder that does."
            )
        if self._finding.options.unanswered and not self._finding.options.split:
            return {WHOLE: partial(self._table, self._folders)}
        by_split = self._by_lists() or self._by_folders()
        return {split: partial(self._table, pictures) for split, pictures in by_split.items()}

    def table(self, reading: Reading) -> Table:
        """Of all the pictures, for files whose split is known already."""
        self.splits()
        return self._table(self._folders, reading)[0]

    def _table(self, pictures: dict[Path, tuple[str, ...]], reading: Reading) -> list[Table]:
        if any(picture in self._pairs for picture in pictures):
            return [sidecars.table(list(pictures), self._pairs, self._role, self._files, self._base, reading)]
        if reading.options.unanswered or (reading.options.sampled and len(set(pictures.values())) == 1):
            return [Table((Place(os.path.relpath(path, self._base)), file_cell(path)) for path in pictures)]
        home = Path(os.path.commonpath([picture.parent for picture in pictures]))
        return [class_folders.table(pictures, self._files, home, self._base, reading)]

    def _by_lists(self) -> dict[str, dict[Path, tuple[str, ...]]]:
        """Pascal VOC's."""
        lists = voc.listed_splits(self._files, self._finding) if self._pairs else {}
        pictures = {composed(key): path for path in self._folders for key in (path.stem, path.name)}
        pictures |= {composed(key): path for path in self._pairs for key in (path.stem, path.name)}
        for split, stems in lists.items():
            missing = sorted(stems - pictures.keys())
            if missing and kind_of(split) != "test":
                cause = f"{self._folder}: ImageSets lists {missing[0]!r} for {split}, and there is no such picture"
                self._finding.unused_inputs.stop("ImageSets", cause, "add it, or take it off the list")
        return {
            split: {pictures[stem]: () for stem in sorted(stems & pictures.keys())} for split, stems in lists.items()
        }

    def _by_folders(self) -> dict[str, dict[Path, tuple[str, ...]]]:
        """A split's folder may be at any depth: train/cat, images/train or cat/train."""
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
        if len(found) == len(names) or len({kind_of(split) for split in found.values()}) > 1:
            return found
        # `train` beside `bus` and `car` is a class, if it holds what they hold.
        trains = [name for name, split in found.items() if kind_of(split) == "train"]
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
            self._finding.unused_inputs.stop(name, cause, "move it into one")
