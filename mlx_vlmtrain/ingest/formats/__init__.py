"""Formats turn files into records, and FORMATS is the only place that names them.

To add a format, write a module whose FORMAT is one of the three kinds in data_file.py, and give it a line in FORMATS.
A FileFormat goes before CSV, which takes any file. If `_REFUSED` knows its first bytes, take them out of there.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...errors import InputError
from ..archives import compression_of, plain_name, unpacked
from ..kinds import is_video
from ..source import ClassNames, Reading, Table
from . import (
    arrow,
    box_lines,
    coco,
    csv_files,
    cvat,
    erniekit,
    json_files,
    label_studio,
    labelme,
    one_hot,
    other_tools,
    predictions,
    regions,
    voc,
    workbooks,
    yolo,
)
from .data_file import DataFile, FileFormat, RowFormat, SidecarFormat

# Among formats of one kind, the first that fits is used.
FORMATS: tuple[FileFormat | SidecarFormat | RowFormat, ...] = (
    # Files of many rows. Those that are not text come first, and CSV takes whatever is left.
    arrow.FORMAT,
    workbooks.FORMAT,
    cvat.FORMAT,
    other_tools.FORMAT,
    coco.FORMAT,
    json_files.FORMAT,
    csv_files.FORMAT,
    # A file for each picture. One that none of these takes is read as the picture's answer, or as its rows.
    yolo.FORMAT,
    voc.FORMAT,
    labelme.FORMAT,
    # Rows that are rewritten, whatever kind of file or object they came from.
    label_studio.FORMAT,
    predictions.FORMAT,
    regions.FORMAT,
    erniekit.FORMAT,
    box_lines.FORMAT,
    one_hot.FORMAT,
)
_REFUSED = {
    (b"\xd0\xcf\x11\xe0",): "an old or locked Excel file. Fix: save it as .xlsx with no password, or as CSV",
    (b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!\x1a"): "compressed with zstd, 7-Zip or RAR. Fix: unpack it first",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image. Fix: give a file of rows, or a folder of images",
    (b"%PDF-",): "a PDF. Fix: give a file of rows that names it, or a folder of PDFs",
    (b"{\\rtf",): "rich text. Fix: in TextEdit, choose Format > Make Plain Text, and save it",
    (b"bplist00", b"SQLite format"): "an app's own database. Fix: export the labels from that app, as CSV or COCO",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Fix: run `git lfs pull`",
}

Kind = TypeVar("Kind", FileFormat, SidecarFormat, RowFormat)


def formats_of(kind: type[Kind]) -> list[Kind]:
    return [form for form in FORMATS if isinstance(form, kind)]


def file_table(path: Path, name: str, reading: Reading, class_names: ClassNames | None = None) -> Table:
    """Reads one data file, in the format that its content shows, whatever its extension is."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Fix: save the data to a file, and give its path.")
    file = DataFile(unpacked(path, reading) if compression_of(path) else path, name, reading)
    file.home, file.is_nested_row = path.parent, partial(is_nested_row, reading=reading)
    file.class_names.update(class_names or {})
    for marks, message in _REFUSED.items():
        if file.start.startswith(marks):
            raise InputError(f"{path} is {message}.")
    if is_video(file.start):
        raise InputError(f"{path} is a video. Fix: give a file of rows that names it, or a folder of clips.")
    form, records = next((form, found) for form in formats_of(FileFormat) if (found := form.read(file)) is not None)
    return Table(records, file.home, form.uniform, file.class_names, name, form.is_sheet)


def format_by_suffix(path: Path) -> FileFormat | None:
    suffix = path.suffix.lower()
    return next((form for form in formats_of(FileFormat) if suffix in form.suffixes), None)


def is_data_file(path: Path) -> bool:
    """Returns whether a file in a folder is one of rows, which may be compressed."""
    return bool(format_by_suffix(plain_name(path))) or any(form.is_own_file(path) for form in formats_of(FileFormat))


def has_subsets(path: Path) -> bool:
    form = format_by_suffix(path)
    return form is not None and form.has_subsets


def config_format(path: Path) -> SidecarFormat | None:
    """Returns the format whose whole dataset this file describes, if there is one."""
    return next((form for form in formats_of(SidecarFormat) if form.is_config(path)), None)


def is_nested_row(row: Mapping[str, Any], reading: Reading) -> bool:
    return any(form.is_nested and form.fits(row, reading) for form in formats_of(RowFormat))


def without_masks(files: Sequence[Path]) -> Sequence[Path]:
    """Returns a folder's files without the pictures that some format keeps as segmentation masks."""
    for form in formats_of(SidecarFormat):
        files = form.without_masks(files)
    return files
