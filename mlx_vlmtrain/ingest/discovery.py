"""Finds the splits in whatever was given as data: a file, a folder, an archive, a hub id or a Python object."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..unused_inputs import UnusedInputs, is_bookkeeping
from . import sidecars
from .archives import is_archive, plain_name, unpacked
from .columns import listed
from .formats import config_format, file_table, format_by_suffix, has_subsets, is_data_file
from .hub import CARD_FILE, Subset, declared_subset, fetch_dataset, is_hub_id
from .in_memory import object_splits
from .listing import entries, files_under, is_picture, without_output
from .picture_folders import PictureFolder, clips_and_documents, name_left_out
from .source import ClassNames, Reading, ReadOptions, Table, Used
from .splits import WHOLE, Splits, choose_splits, split_folders, split_in, split_kind

_VERSION = re.compile(r"(?<![a-z])(?:v|ver|version|rev|draft|final|copy|backup)[ _.-]?[\d.]+|\(\d+\)", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")  # WebDataset's shard-{000..009}.tar


@contextmanager
def find_splits(data: Any, options: ReadOptions, validation: bool) -> Iterator[tuple[str, Splits, Reading]]:
    """Yields the data's name, its splits, and the Reading that records the search for them.

    Splits are read inside the block, so errors of the disk that arise there are explained too.
    """
    options.check()
    is_path = isinstance(data, str | os.PathLike)
    name = os.fsdecode(data) if is_path else "the validation data" if validation else "the data"
    search = Reading(options, UnusedInputs(options.ignore))
    try:
        splits = _path_splits(data, search, validation) if is_path else object_splits(data)
        if not splits:
            raise InputError(f"{name} has no rows. Fix: give data with at least one example.")
        yield name, splits, search
    except OSError as error:
        if not is_path:  # raised by the caller's own iterator
            raise
        cause = f"{error.filename or name} cannot be read ({error.strerror or error})"
        raise InputError(f"{cause}. Fix: check the path and its permissions.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not valid text ({error}). Fix: save it again, as UTF-8.") from error


def _path_splits(data: str | os.PathLike[str], search: Reading, validation: bool) -> Splits:
    name = os.fsdecode(data)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        search.folder = path
        return _folder_splits(path, search, name)
    if is_archive(path):
        return _archive_splits([path], search)
    if form := config_format(path):
        return form.config_splits(path, path.parent, search)
    if name and os.path.exists(path):
        if search.options.subset and not validation and not has_subsets(path):
            raise InputError(f"{name} is one file, and has no subsets. Fix: leave out --hf-dataset-config.")
        return {WHOLE: lambda reading: [file_table(path, path.name, reading)]}
    if _RANGE.search(name):
        return _archive_splits(_numbered_paths(str(path)), search)
    if isinstance(data, str) and is_hub_id(name):
        search.repository = fetch_dataset(name, search.options, validation)
        return _folder_splits(search.repository, search, name)
    raise InputError(f"{name!r} does not exist. Fix: give a data file, a folder, or a hub dataset as owner/name.")


def _numbered_paths(pattern: str) -> list[Path]:
    before, first, last, after = _RANGE.split(pattern, maxsplit=1)
    paths = []
    for number in range(int(first), int(last) + 1):
        paths.append(Path(f"{before}{number:0{len(first)}}{after}"))
        if not is_archive(paths[-1]):
            raise InputError(f"{paths[-1]} is missing, or is no archive. Fix: correct the range in {pattern}.")
    return paths


def _folder_splits(folder: Path, search: Reading, data: str) -> Splits:
    """Returns the splits of the chosen subset, which the folder's card declares or which is a folder inside it."""
    finder, options = _FolderSearch(folder, search), search.options
    subset = declared_subset(folder, options, data)
    if subset:
        search.use(Used.SUBSET)
        search.files.append(folder / CARD_FILE)
        if not subset.patterns:
            return finder.splits(folder / subset.folder)
        return {split: partial(finder.declared, subset, split) for split in subset.patterns}
    name = options.subset or options.trained_subset
    if name is None or name == "default":
        return finder.splits(folder)
    for parent in (folder, folder / "data"):
        if (parent / name).is_dir():
            search.use(Used.SUBSET)
            return finder.splits(parent / name)
    if not options.subset:
        return finder.splits(folder)
    if any(map(has_subsets, entries(folder))):
        raise InputError(f"{data} has no subset {name!r}. Fix: to choose a sheet, give the workbook itself as --data.")
    names = listed(path.name for path in entries(folder) if path.is_dir())
    raise InputError(f"{data} has no subset {name!r} (its folders: {names}). Fix: correct --hf-dataset-config.")


def _archive_splits(archives: Sequence[Path], search: Reading) -> Splits:
    """Reads one archive as the folder that it holds, and several as shards, like those of a WebDataset."""
    if len(archives) == 1:
        search.folder = unpacked(archives[0], search)
        return _folder_splits(search.folder, search, str(archives[0]))
    return {split: partial(_archive_tables, own) for split, own in _by_split(list(archives)).items()}


def _archive_tables(archives: list[Path], reading: Reading) -> Iterator[Table]:
    _require_shards(archives)
    for archive in archives:
        folder = unpacked(archive, reading)
        for table in _FolderSearch(folder, reading).part(folder, reading):
            table.records = ((where.within(archive.name), row) for where, row in table.records)
            yield table


def _is_data(path: Path) -> bool:
    return is_data_file(path) and not is_bookkeeping("file", plain_name(path).name) and not path.is_dir()


def _is_metadata(path: Path) -> bool:
    name = plain_name(path)
    return name.stem.lower() == "metadata" and name.suffix.lower() != ".json" and _is_data(path)


def _tables_among(files: Sequence[Path], is_whole_tree: bool = True) -> list[Path]:
    """Returns the data files that are no sidecars. Plain tables are preferred to workbooks and packed ones."""
    data = list(filter(_is_data, files))
    paired = {path for pairs in sidecars.pair_up(files).values() for path in pairs.values()} if data else set()
    if data and is_whole_tree and not any(map(is_picture, files)):
        paired = _json_sidecars(files)
    kinds = {(path.parent, path.suffix.lower()) for path in paired}
    tables = [path for path in data if (path.parent, path.suffix.lower()) not in kinds or _is_metadata(path)]
    plain = [path for path in tables if format_by_suffix(path) and not has_subsets(path)]
    return sorted(plain or tables)


def _json_sidecars(files: Sequence[Path]) -> set[Path]:
    """Returns the JSON sidecars of clips and PDFs. A lone data.json or a train.json is a table even beside its PDF."""
    sets = sidecars.pair_up(files, clips_and_documents(files)).values()
    found = {path for pairs in sets for path in pairs.values() if path.suffix.lower() == ".json"}
    return found if len({path for path in found if not split_kind(path.stem)}) > 1 else set()


class _FolderSearch:
    """This searches a folder with no card. Its own tables come first, then a format's config, then subfolders."""

    def __init__(self, base: Path, search: Reading) -> None:
        self.base, self.search = base, search  # places are named from `base`

    def splits(self, folder: Path) -> Splits:
        paths = list(filter(self._is_wanted, entries(folder)))
        folders = [path for path in paths if path.is_dir()]
        if (folder / "dataset_dict.json").is_file():
            return {path.name: partial(self.part, path) for path in folders if (path / "state.json").is_file()}
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return {WHOLE: partial(self._saved, folder)}
        tables = _tables_among(paths, is_whole_tree=False)
        if len(tables) > 1 and all(path.suffix.lower() == ".json" and not split_in(path.stem) for path in tables):
            tables = [path for path in _tables_among(self._files_under(folder)) if path.parent == folder]
        if tables:
            return {split: partial(self._shards, own) for split, own in _by_split(tables).items()}
        configs = {path: form for path in paths if (form := config_format(path))}
        if len(configs) > 1:
            raise InputError(f"{folder} holds {listed(path.name for path in configs)}. Fix: give the path of one.")
        for path, form in configs.items():
            return form.config_splits(path, self.base, self.search)
        return self._below(folder, folders)

    def _below(self, folder: Path, folders: list[Path]) -> Splits:
        """Returns the splits of a folder that has no table of its own."""
        files = self._files_under(folder)
        has_one_folder = len(folders) == 1 and not split_folders([folders[0].name])
        if has_one_folder and all(path.parent != folder or is_bookkeeping("file", path.name) for path in files):
            return self.splits(folders[0])  # as an archive wraps what it holds
        tables = _tables_among(files)
        named = {folder / name: split for name, split in split_folders([path.name for path in folders]).items()}
        has_train = any(split_kind(split) == "train" for split in named.values())
        are_splits = len(set(named.values())) == len(named) and (has_train or len(named) == len(folders))
        holders = [*tables, *filter(is_archive, files)]
        if are_splits and any(split in path.parents for path in holders for split in named):
            return {split: partial(self.part, path) for path, split in named.items()}
        if tables and not (are_splits and _explains_itself(list(named), files)):
            return self._tables_below(folder, tables)
        archives = [path for path in files if is_archive(path) and path.parent in (folder, folder / "data")]
        if archives and not any(map(is_picture, files)):
            why = f"The archive beside them is read. To use them instead, give --ignore {archives[0].name}"
            name_left_out(clips_and_documents(files), self.base, why, self.search)
            return _archive_splits(archives, self.search)
        splits = PictureFolder(folder, files, self.base, self.search).splits()
        # An empty val/ is a fault to report, and no reason to hold out training rows instead.
        empty = {split: partial(self.part, path) for path, split in named.items() if not entries(path)}
        return splits if WHOLE in splits else empty | splits

    def _tables_below(self, folder: Path, tables: list[Path]) -> Splits:
        if any(folder / "data" in path.parents and not _is_metadata(path) for path in tables):
            return self.splits(folder / "data")
        metadata = list(filter(_is_metadata, tables))
        if metadata and all(folder / "data" in path.parents for path in metadata):
            return self.splits(folder / "data")
        if metadata:
            return {WHOLE: partial(self._shards, metadata)}
        home = tables[0].parent
        if all(path.parent == home for path in tables) and re.search("annot|label|meta|csv", home.name, re.IGNORECASE):
            return self.splits(home)
        # Folder names are no answers when the real ones may be in a table further down.
        names = listed(path.relative_to(folder) for path in tables)
        raise InputError(
            f"{folder} has data files only in its subfolders: {names}. "
            "Fix: give the path of one, name its folder with --hf-dataset-config, or do without it with --ignore."
        )

    def _is_wanted(self, path: Path) -> bool:
        return not (
            self.search.options.ignore and self.search.unused_inputs.is_ignored(os.path.relpath(path, self.base))
        )

    def _files_under(self, folder: Path) -> list[Path]:
        return files_under(folder, self._is_wanted)

    def declared(self, subset: Subset, split: str, reading: Reading) -> Iterator[Table]:
        """Yields the tables of a split that a card declares."""
        root, patterns = self.base / subset.folder, subset.patterns[split]
        found = {root / name for pattern in patterns for name in glob.glob(pattern, root_dir=root, recursive=True)}
        files = without_output(set(filter(Path.is_file, found)), root)
        if not files:
            raise InputError(f"{root} has no file that matches {listed(patterns)}. Fix: download the data files.")
        data = list(filter(_is_metadata, files)) or _tables_among(files)
        if data:
            yield from self._files(data, reading, subset.class_names)
        elif all(map(is_archive, files)):
            yield from _archive_tables(files, reading)
        else:
            yield PictureFolder(root, files, self.base, reading).table(reading)

    def part(self, folder: Path, reading: Reading) -> Iterator[Table]:
        """Yields the tables in one split's folder."""
        inner = _FolderSearch(self.base, reading).splits(folder)
        chosen, _ = choose_splits(str(folder), inner, None, validation=False)
        yield from inner[chosen](reading)

    def _saved(self, folder: Path, reading: Reading) -> Iterator[Table]:
        """Reads what `save_to_disk` wrote. `load_from_disk` fails without torch if the dataset had the torch format."""
        state = folder / "state.json"  # says which files are rows, and not caches
        reading.files += [state, folder / "dataset_info.json"]
        try:
            files = [folder / item["filename"] for item in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{state} is damaged. Fix: save the dataset again.") from error
        return self._files(files, reading)

    def _shards(self, files: list[Path], reading: Reading) -> Iterator[Table]:
        _require_shards(files)
        return self._files(files, reading)

    def _files(self, files: list[Path], reading: Reading, class_names: ClassNames | None = None) -> Iterator[Table]:
        for path in files:
            name = str(path.relative_to(self.base))
            reading.note(f"from {name}" if len(files) == 1 else f"from {len(files):,} files")
            yield file_table(path, name, reading, class_names)


def _explains_itself(splits: list[Path], files: Sequence[Path]) -> bool:
    """Returns whether these folders hold answers, as a file for each picture or as folders of classes."""
    inside = [path for path in files if any(split in path.parents for split in splits)]
    return bool(sidecars.pair_up(inside)) or len({path.parent for path in inside if is_picture(path)}) > len(splits)


def _require_shards(files: list[Path]) -> None:
    """Raises unless the files' names differ in nothing but a number that is not a version."""
    names = listed(path.name for path in files)
    if len({re.sub(r"\d+(-of-\d+[^.]*)?", "", path.name) for path in files}) > 1:
        fix = "give the path of one, or give each as a --data of its own"
        raise InputError(f"{files[0].parent} holds several data files: {names}. Fix: {fix}.")
    if len({tuple(_VERSION.findall(path.name)) for path in files}) > 1:
        fix = "give the path of the right one, or each as a --data of its own to join them"
        raise InputError(f"{files[0].parent} holds {names}, which look like versions of one table. Fix: {fix}.")


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    metadata = list(filter(_is_metadata, files))
    if metadata:
        return {WHOLE: metadata}
    by_split: dict[str, list[Path]] = {}
    for path in files:
        by_split.setdefault(split_in(plain_name(path).stem) or WHOLE, []).append(path)
    # Beside train.jsonl, other files are not rows. Beside only test.jsonl, they may be the training set.
    others = by_split.pop(WHOLE, [])
    has_train = any(split_kind(split) == "train" for split in by_split)
    return by_split if has_train or not others else {WHOLE: files}
