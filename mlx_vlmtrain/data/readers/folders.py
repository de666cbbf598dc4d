"""Finds the data in a folder, and its splits."""

import glob
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...errors import InputError
from .cards import CARD_FILE, Subset, declared_subset
from .columns import listed
from .formats import DATA_SUFFIXES, file_table
from .formats.image_folders import image_folder_table
from .listing import entries, files_under, without_output
from .source import ClassNames, Reading, Table
from .splits import WHOLE, Splits, choose_splits, kind_of, split_in

_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset-metadata.json", "config.json")


def folder_splits(folder: Path, finding: Reading, data: str) -> Splits:
    finder, options = _Finder(folder), finding.options
    subset = declared_subset(folder, options, data)
    if subset:
        finding.use("subset")
        finding.files.append(folder / CARD_FILE)
        if not subset.patterns:
            return finder.splits(folder / subset.folder)
        return {split: partial(finder.declared, subset, split) for split in subset.patterns}
    name = options.subset or options.trained_subset
    if name is None or name == "default":
        return finder.splits(folder)
    for parent in (folder, folder / "data"):
        if (parent / name).is_dir():
            finding.use("subset")
            return finder.splits(parent / name)
    if not options.subset:
        return finder.splits(folder)
    names = listed(path.name for path in entries(folder) if path.is_dir())
    raise InputError(f"{data} has no subset {name!r} (its folders: {names}). Fix: correct --hf-dataset-config.")


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in DATA_SUFFIXES and path.name not in _NOT_DATA and not path.is_dir()


def _is_metadata(path: Path) -> bool:
    return path.stem.lower() == "metadata" and path.suffix.lower() != ".json" and _is_data(path)


class _Finder:
    def __init__(self, base: Path) -> None:
        self.base = base  # places are named from here

    def splits(self, folder: Path) -> Splits:
        paths = entries(folder)
        folders = [path for path in paths if path.is_dir()]
        if (folder / "dataset_dict.json").is_file():
            return {path.name: partial(self._part, path) for path in folders if (path / "state.json").is_file()}
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return {WHOLE: partial(self._saved, folder)}
        files = sorted(filter(_is_data, paths))
        if files:
            return {split: partial(self._shards, own) for split, own in _by_split(files).items()}
        named = [path for path in folders if kind_of(path.name)]
        if named and (len(named) == len(folders) or any(kind_of(path.name) == "train" for path in named)):
            return {path.name: partial(self._part, path) for path in named}
        inner = folder / "data"
        if inner in folders and any(_is_data(path) or kind_of(path.name) for path in entries(inner)):
            return self.splits(inner)
        return {WHOLE: partial(self._walk, folder)}

    def declared(self, subset: Subset, split: str, reading: Reading) -> Iterator[Table]:
        root, patterns = self.base / subset.folder, subset.patterns[split]
        found = {root / name for pattern in patterns for name in glob.glob(pattern, root_dir=root, recursive=True)}
        files = without_output(set(filter(Path.is_file, found)), root)
        if not files:
            raise InputError(f"{root} has no file that matches {listed(patterns)}. Fix: download the data files.")
        data = list(filter(_is_metadata, files)) or list(filter(_is_data, files))
        if data:
            yield from self._files(data, reading, subset.class_names)
        else:
            yield image_folder_table(root, files, self.base, reading)

    def _part(self, folder: Path, reading: Reading) -> Iterator[Table]:
        """The rows of one split's folder."""
        inner = self.splits(folder)
        chosen, _ = choose_splits(str(folder), inner, None, validation=False)
        yield from inner[chosen](reading)

    def _saved(self, folder: Path, reading: Reading) -> Iterator[Table]:
        """What `save_to_disk` wrote. `load_from_disk` fails without torch if the dataset had the torch format."""
        state = folder / "state.json"  # says which files are rows, and not caches
        reading.files += [state, folder / "dataset_info.json"]
        try:
            files = [folder / item["filename"] for item in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{state} is damaged. Fix: save the dataset again.") from error
        return self._files(files, reading)

    def _shards(self, files: list[Path], reading: Reading) -> Iterator[Table]:
        unnumbered = {re.sub(r"\d+(-of-\d+.*)?", "", path.stem) + path.suffix for path in files}
        if len(unnumbered) > 1:
            names = listed(path.name for path in files)
            raise InputError(f"{files[0].parent} holds several data files: {names}. Fix: give the path of one.")
        return self._files(files, reading)

    def _files(self, files: list[Path], reading: Reading, class_names: ClassNames | None = None) -> Iterator[Table]:
        for path in files:
            name = str(path.relative_to(self.base))
            reading.notes.append(f"from {name}" if len(files) == 1 else f"from {len(files):,} files")
            yield file_table(path, name, reading, class_names)

    def _walk(self, folder: Path, reading: Reading) -> Iterator[Table]:
        files = files_under(folder)
        data = list(filter(_is_data, files))
        metadata = list(filter(_is_metadata, data))
        if metadata:
            yield from self._shards(metadata, reading)
        elif data:
            # Folder names are no answers when the real ones may be in a table further down.
            names = listed(path.relative_to(folder) for path in data)
            raise InputError(
                f"{folder} has data files only in its subfolders: {names}. "
                "Fix: give the path of one, or name its folder with --hf-dataset-config."
            )
        else:
            yield image_folder_table(folder, files, self.base, reading)


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    metadata = list(filter(_is_metadata, files))
    if metadata:
        return {WHOLE: metadata}
    by_split: dict[str, list[Path]] = {}
    for path in files:
        by_split.setdefault(split_in(path.stem) or WHOLE, []).append(path)
    # Beside train.jsonl, other files are not rows. Beside only test.jsonl, they may be the training set.
    others = by_split.pop(WHOLE, [])
    has_train = any(kind_of(split) == "train" for split in by_split)
    return by_split if has_train or not others else {WHOLE: files}
