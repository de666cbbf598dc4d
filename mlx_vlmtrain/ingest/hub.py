"""Fetches hub datasets, and reads the subsets and splits that a dataset's card (its README.md) declares.

A fetched dataset is read like any folder. `load_dataset` would turn the CSV cell 007 into 7, fetch every split, and
fail a whole file for one bad row.
"""

import glob
import itertools
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..unused_inputs import UnusedInputs, is_bookkeeping
from .columns import listed, plain
from .formats import file_table, format_by_suffix
from .kinds import SUFFIXES, first_item, kind_named
from .source import ClassNames, Reading, ReadOptions
from .splits import choose_splits

_SAMPLE_ROWS = 16
_OTHER_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".yaml", ".pdf", *SUFFIXES["video"])  # that only a path would end in
CARD_FILE = "README.md"


def is_hub_id(text: str) -> bool:
    """Returns whether the text is `owner/name`, and is not more likely to be a mistyped path."""
    named = re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", text, re.ASCII)
    is_file_name = format_by_suffix(Path(text)) or text.lower().endswith(_OTHER_SUFFIXES)
    return bool(named) and not is_file_name and not Path(text).parent.is_dir()


def fetch_dataset(repo: str, options: ReadOptions, validation: bool) -> Path:
    """Returns the dataset's folder in the hub's cache, with at least the files of the splits that will be read."""
    subset = declared_subset(_download(repo, [CARD_FILE]), options, repo)
    if subset is None or not subset.patterns:
        return _download(repo, None)
    splits = choose_splits(repo, subset.patterns, options.split, validation)
    patterns = [posixpath.join(subset.folder, path) for split in splits if split for path in subset.patterns[split]]
    # The hub's filter has no "**/", but its "*" crosses folders.
    folder = _download(repo, [posixpath.normpath(pattern).replace("**/", "*") for pattern in patterns])
    files = [name for pattern in patterns for name in glob.glob(pattern, root_dir=folder, recursive=True)]
    is_packed = all(form and form.embeds_images for form in (format_by_suffix(Path(name)) for name in files))
    if is_packed and not any(_names_files(folder / name, options) for name in files[:1]):
        return folder
    return _download(repo, None)  # the rows point to files elsewhere in the repository


def _names_files(table: Path, options: ReadOptions) -> bool:
    """Returns whether a table's first rows name clips or PDFs, which are often too large to be embedded."""
    reading = Reading(options, UnusedInputs(options.ignore))
    video_columns = ("video", "videos", plain(options.named_column("video")))
    for _, row in itertools.islice(file_table(table, table.name, reading).records, _SAMPLE_ROWS):
        for column, cell in row.items() if isinstance(row, Mapping) else ():
            cell = first_item(first_item(cell))
            name = cell.get("path") if isinstance(cell, Mapping) and not cell.get("bytes") else cell
            is_path = isinstance(name, str) and name.strip() and ":" not in name
            is_used = not reading.unused_inputs.is_ignored(column) and not is_bookkeeping("column", column)
            if (
                is_path
                and is_used
                and (plain(column) in video_columns or kind_named(str(name)) in ("video", "document"))
            ):
                return True
    return False


def _download(repo: str, patterns: list[str] | None) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo, repo_type="dataset", allow_patterns=patterns, ignore_patterns="*.py"
            )
        )
    except Exception as error:  # its own errors, and those of whichever HTTP client this version uses
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"{repo} is not a file or folder, and could not be fetched as a hub dataset ({reason}). "
            "Fix: check the name, the connection and HF_HUB_OFFLINE; for a private or gated dataset, run "
            "`hf auth login`."
        ) from error


@dataclass(frozen=True)
class Subset:
    patterns: dict[str, list[str]]  # by split; empty when the card names only a folder
    folder: str
    class_names: ClassNames


def declared_subset(folder: Path, options: ReadOptions, data: str) -> Subset | None:
    """Returns the chosen subset of the folder's card, or None if no card declares any."""
    readme = folder / CARD_FILE
    text = readme.read_text(encoding="utf-8-sig", errors="replace") if readme.is_file() else ""
    if not text.lstrip().startswith("---") or "configs:" not in text:
        return None
    try:
        subset = _subset(text, options, data)
        paths = [Path(subset.folder, path) for path in sum(subset.patterns.values(), [""])] if subset else []
    except InputError:
        raise
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{readme}: its header cannot be read ({error}). Fix: correct it, or give a file.") from error
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise InputError(f"{readme} names files outside its folder. Fix: make its data_files relative to it.")
    return subset


def _subset(text: str, options: ReadOptions, data: str) -> Subset | None:
    from huggingface_hub import DatasetCard

    card = DatasetCard(text, ignore_metadata_errors=True).data
    configs, infos = _by_config_name(card.get("configs")), _by_config_name(card.get("dataset_info"))
    if not configs:
        return None
    trained = options.trained_subset if options.trained_subset in configs else None
    defaults = [name for name, own in configs.items() if len(configs) == 1 or name == "default" or own.get("default")]
    if len(defaults) > 1 and not (options.subset or trained):
        raise ValueError(f"{listed(defaults)} are each the default subset")
    name = options.subset or trained or next(iter(defaults), None)
    if name is None or name not in configs:
        problem = f"has no subset {name!r}" if name else f"has {len(configs)} subsets"
        raise InputError(f"{data} {problem}. Fix: give --hf-dataset-config one of {listed(configs)}.")
    info = infos.get(name, {} if "default" in configs else infos.get("default", {}))  # one with no name holds for all
    config = configs[name]
    return Subset(_patterns(config.get("data_files")), config.get("data_dir", ""), _class_names(info.get("features")))


def _by_config_name(entries: Any) -> dict[str, Any]:
    """Indexes a card's `configs` or `dataset_info`. For a local folder, people leave the name out."""
    entries = [entries] if isinstance(entries, dict) else entries or []
    return {str(entry.get("config_name", "default")): entry for entry in entries}


def _patterns(data_files: Any) -> dict[str, list[str]]:
    """Returns the file patterns of each split. Patterns that are given with no split are the training data."""
    if isinstance(data_files, list) and any(isinstance(item, dict) for item in data_files):
        by_split = {item["split"]: item["path"] for item in data_files if set(item) == {"split", "path"}}
        if len(by_split) < len(data_files):
            raise ValueError("each item of data_files must have just a `path` and a `split` of its own")
    else:
        by_split = data_files if isinstance(data_files, dict) else {"train": data_files} if data_files else {}
    return {str(split): paths if isinstance(paths, list) else [paths] for split, paths in by_split.items()}


def _class_names(feature: Any, column: str = "") -> ClassNames:
    """Returns the names of each `class_label` among a card's features, by column or by `column.key`."""
    if isinstance(feature, list):  # of columns, or of a struct's fields
        found = (_class_names(inner, f"{column}.{inner['name']}" if column else inner["name"]) for inner in feature)
        return {key: names for own in found for key, names in own.items()}
    if not isinstance(feature, dict):
        return {}
    if "class_label" not in feature:
        inner = (feature[key] for key in ("dtype", "struct", "list", "large_list", "sequence") if key in feature)
        return _class_names(next(inner, None), column)
    names = feature["class_label"].get("names")
    if isinstance(names, dict):
        by_id = {int(number): name for number, name in names.items()}
        names = [by_id[number] for number in range(len(by_id))]
    return {column: list(map(str, names))} if names else {}
