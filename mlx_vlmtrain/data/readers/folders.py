"""Finds the data in a folder, and its splits."""

import glob
import json
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from ...errors import InputError
from .cards import Subset, declared_subset
from .columns import listed
from .files import DATA_SUFFIXES, file_table
from .image_folders import files_under, image_folder_table, is_visible
from .source import ReadOptions, Table
from .splits import WHOLE, Splits, choose_splits, kind_of, split_in

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset-metadata.json", "config.json")


def folder_splits(folder: Path, options: ReadOptions, data: str) -> Splits:
    finder = _Finder(folder, options)
    if subset := declared_subset(folder, options.subset, data):
        return finder.declared(subset) if subset.patterns else finder.splits(folder / subset.folder)
    if options.subset is None or options.subset == "default":
        return finder.splits(folder)
    for parent in (folder, folder / "data"):
        if (parent / options.subset).is_dir():
            return finder.splits(parent / options.subset)
    names = listed(path.name for path in _entries(folder) if path.is_dir())
    raise InputError(
        f"{data} has no subset {options.subset!r} (its folders: {names}). Fix: correct --hf-dataset-config."
    )


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_visible(path.name))


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in DATA_SUFFIXES and path.name not in _NOT_DATA and not path.is_dir()


def _is_metadata(path: Path) -> bool:
    return path.stem.lower() == "metadata" and path.suffix.lower() != ".json" and _is_data(path)


def _are_shards(files: list[Path]) -> bool:
    return len({re.sub(r"\d+(-of-\d+.*)?", "", path.stem) + path.suffix for path in files}) == 1


class _Finder:
    def __init__(self, base: Path, options: ReadOptions) -> None:
        self.base, self.options = base, options

    def splits(self, folder: Path) -> Splits:
        entries = _entries(folder)
        folders = [path for path in entries if path.is_dir()]
        if (folder / "dataset_dict.json").is_file():
            return {path.name: partial(self._part, path) for path in folders if (path / "state.json").is_file()}
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return {WHOLE: partial(self._saved, folder)}
        files = [path for path in entries if _is_data(path)]
        if metadata := [path for path in files if _is_metadata(path)]:
            return {WHOLE: partial(self._alike, metadata)}
        by_split: dict[str, list[Path]] = {}
        for path in files:
            by_split.setdefault(split_in(path.stem) or WHOLE, []).append(path)
        # Beside train.jsonl, other files are not rows. Beside only test.jsonl, they may be the training set.
        if by_split.keys() - {WHOLE} and (WHOLE not in by_split or any(kind_of(s) == "train" for s in by_split)):
            return {split: partial(self._alike, paths) for split, paths in by_split.items() if split != WHOLE}
        if files:
            return {WHOLE: partial(self._alike, files)}
        named = [path for path in folders if kind_of(path.name)]
        if named and (len(named) == len(folders) or any(kind_of(path.name) == "train" for path in named)):
            return {path.name: partial(self._part, path) for path in named}
        if (folder / "data").is_dir() and any(_is_data(p) or kind_of(p.name) for p in _entries(folder / "data")):
            return self.splits(folder / "data")
        return {WHOLE: partial(self._walk, folder)}

    def declared(self, subset: Subset) -> Splits:
        def tables(patterns: list[str]) -> Iterator[Table]:
            root = self.base / subset.folder
            found = {root / name for pattern in patterns for name in glob.glob(pattern, root_dir=root, recursive=True)}
            files = sorted(path for path in found if path.is_file())
            if not files:
                raise InputError(f"{root} has no file that matches {listed(patterns)}. Fix: download the data files.")
            data = [path for path in files if _is_metadata(path)] or [path for path in files if _is_data(path)]
            yield from self._files(data, subset.class_names) if data else [image_folder_table(root, files, self.base)]

        return {split: partial(tables, patterns) for split, patterns in subset.patterns.items()}

    def _part(self, folder: Path) -> Iterator[Table]:
        """The rows of one split's folder."""
        inner = self.splits(folder)
        yield from inner[choose_splits(str(folder), inner, None, validation=False)[0]]()

    def _saved(self, folder: Path) -> Iterator[Table]:
        """What `save_to_disk` wrote: the folder may also hold cache files, so state.json says which are rows."""
        try:
            files = [
                folder / item["filename"] for item in json.loads((folder / "state.json").read_bytes())["_data_files"]
            ]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / 'state.json'} is damaged. Fix: save the dataset again.") from error
        return self._files(files)

    def _alike(self, files: list[Path]) -> Iterator[Table]:
        if not _are_shards(files):
            names = listed(path.name for path in files)
            raise InputError(f"{files[0].parent} holds several data files: {names}. Fix: give the path of one.")
        return self._files(files)

    def _files(self, files: list[Path], class_names: Mapping[str, Sequence[str]] | None = None) -> Iterator[Table]:
        for path in files:
            table = file_table(path, str(path.relative_to(self.base)), self.options)
            if class_names:
                table.class_names = ChainMap(table.class_names, class_names)  # type: ignore[arg-type]
            table.notes.append(f"from {path.relative_to(self.base) if len(files) == 1 else f'{len(files):,} files'}")
            yield table

    def _walk(self, folder: Path) -> Iterator[Table]:
        files = files_under(folder)
        if metadata := [path for path in files if _is_metadata(path)]:
            yield from self._alike(metadata)
        elif data := [path for path in files if _is_data(path)]:
            # Folder names are no answers when the real ones may be in a table further down.
            names = listed(path.relative_to(folder) for path in data)
            raise InputError(
                f"{folder} has data files only in its subfolders: {names}. "
                "Fix: give the path of one, or name its folder with --hf-dataset-config."
            )
        else:
            yield image_folder_table(folder, files, self.base)
