"""Hub datasets, fetched and then read like any folder.

`load_dataset` would turn the CSV cell 007 into 7, fetch every split, and fail a whole file for one bad row.
"""

import glob
import itertools
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import InputError
from ..unused_inputs import UnusedInputs, is_bookkeeping
from .cards import CARD_FILE, declared_subset
from .columns import plain
from .formats import DATA_SUFFIXES, file_table
from .kinds import SUFFIXES, first_item, kind_named
from .source import Reading, ReadOptions
from .splits import choose_splits

_SAMPLE_ROWS = 16
_FILE_SUFFIXES = (*DATA_SUFFIXES, ".zip", ".tar", ".gz", ".tgz", ".yaml", ".pdf", *SUFFIXES["video"])


def is_hub_id(text: str) -> bool:
    """`owner/name`, unless it is more likely a mistyped path."""
    named = re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", text, re.ASCII)
    return bool(named) and not text.lower().endswith(_FILE_SUFFIXES) and not Path(text).parent.is_dir()


def fetch_dataset(repo: str, options: ReadOptions, validation: bool) -> Path:
    """The dataset's folder in the hub's cache, with at least the files of the splits that will be read."""
    subset = declared_subset(_download(repo, [CARD_FILE]), options, repo)
    if subset is None or not subset.patterns:
        return _download(repo, None)
    splits = choose_splits(repo, subset.patterns, options.split, validation)
    patterns = [posixpath.join(subset.folder, path) for split in splits if split for path in subset.patterns[split]]
    # The hub's filter has no "**/", but its "*" crosses folders.
    folder = _download(repo, [posixpath.normpath(pattern).replace("**/", "*") for pattern in patterns])
    files = [name for pattern in patterns for name in glob.glob(pattern, root_dir=folder, recursive=True)]
    is_packed = all(name.endswith((".parquet", ".arrow")) for name in files)
    if is_packed and not any(_names_files(folder / name, options) for name in files[:1]):
        return folder
    return _download(repo, None)  # the rows point to files elsewhere in the repository


def _names_files(table: Path, options: ReadOptions) -> bool:
    """Clips and PDFs are large, and so are often kept beside a table that would embed its pictures."""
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
