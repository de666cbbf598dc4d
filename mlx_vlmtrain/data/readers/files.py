"""One data file, read by what it holds rather than by its extension."""

import re
from pathlib import Path

from ...errors import InputError
from .arrow import arrow_file_table
from .csv_files import csv_table
from .json_files import json_table
from .source import ReadOptions, Table
from .textfiles import open_text

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow")
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive. Fix: save it as CSV, or unpack it",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): "compressed. Fix: unpack it first",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image. Fix: give a file of rows, or a folder of images",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Fix: run `git lfs pull`",
}


def file_table(path: Path, name: str, options: ReadOptions) -> Table:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Fix: save the data to a file, and give its path.")
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return arrow_file_table(path, name, parquet=start.startswith(b"PAR1"))
    for marks, message in _OTHER_FORMATS.items():
        if start.startswith(marks):
            raise InputError(f"{path} is {message}.")
    if path.suffix.lower() in (".parquet", ".arrow") and not start.startswith((b"{", b"[")):
        raise InputError(f"{path} is not a {path.suffix[1:].title()} file. Fix: write or download it again.")
    with open_text(path, []) as text:
        opening = text.read(4096)
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', opening)
    is_json = looks_like_json or (
        path.suffix.lower() in JSON_SUFFIXES and (re.search(r"[{\[]", opening) or not opening.strip())
    )
    return (json_table if is_json else csv_table)(path, name, options)
