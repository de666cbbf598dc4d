"""Hub datasets, fetched and then read like any folder.

`load_dataset` would turn the CSV cell 007 into 7, fetch every split, and fail a whole file for one bad row.
"""

import glob
import posixpath
import re
from pathlib import Path

from ...errors import InputError
from .cards import CARD_FILE, declared_subset
from .formats import DATA_SUFFIXES
from .source import ReadOptions
from .splits import choose_splits

_FILE_SUFFIXES = (*DATA_SUFFIXES, ".zip", ".tar", ".gz", ".tgz", ".yaml")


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
    files = (name for pattern in patterns for name in glob.glob(pattern, root_dir=folder, recursive=True))
    if all(name.endswith((".parquet", ".arrow")) for name in files):
        return folder
    return _download(repo, None)  # text files point to images elsewhere in the repository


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
