"""Formats turn a file's bytes into records. To add one, write a module with `fits` and `records`, and list it here."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ..archives import compression_of, unpacked
from ..kinds import is_video
from ..source import ClassNames, Reading, Record, Table
from . import arrow, box_lines, csv_files, cvat, erniekit, json_files, label_studio, one_hot, regions, workbooks
from .data_file import DataFile
from .other_tools import refuse_other_tool


class Format(NamedTuple):
    suffixes: tuple[str, ...]  # by which its files are found in a folder
    fits: Callable[[DataFile], bool]
    records: Callable[[DataFile], Iterable[Record]]
    uniform: bool = True  # every row has the same columns
    is_sheet: bool = False


FORMATS = (  # the first that fits is used, so those that are not text come first
    Format(arrow.SUFFIXES, arrow.fits, arrow.records),
    Format(workbooks.SUFFIXES, workbooks.fits, workbooks.records, is_sheet=True),
    Format(json_files.SUFFIXES, json_files.fits, json_files.records, uniform=False),
    Format((), cvat.fits, cvat.records),  # most XML files belong to one picture each
    Format((".csv", ".tsv"), lambda file: True, csv_files.records, is_sheet=True),
)
LABELLING_EXPORTS = (label_studio, regions, erniekit, box_lines, one_hot)  # which may lie in any kind of table
DATA_SUFFIXES = tuple(suffix for form in FORMATS for suffix in form.suffixes)
_REFUSED = {
    (b"\xd0\xcf\x11\xe0",): "an old or locked Excel file. Fix: save it as .xlsx with no password, or as CSV",
    (b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!\x1a"): "compressed with zstd, 7-Zip or RAR. Fix: unpack it first",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image. Fix: give a file of rows, or a folder of images",
    (b"%PDF-",): "a PDF. Fix: give a file of rows that names it, or a folder of PDFs",
    (b"{\\rtf",): "rich text. Fix: in TextEdit, choose Format > Make Plain Text, and save it",
    (b"bplist00", b"SQLite format"): "an app's own database. Fix: export the labels from that app, as CSV or COCO",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Fix: run `git lfs pull`",
}


def file_table(path: Path, name: str, reading: Reading, class_names: ClassNames | None = None) -> Table:
    """One data file, read by what it holds rather than by its extension."""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Fix: save the data to a file, and give its path.")
    file = DataFile(unpacked(path, reading) if compression_of(path) else path, name, reading)
    file.home = path.parent
    file.class_names.update(class_names or {})
    for marks, message in _REFUSED.items():
        if file.start.startswith(marks):
            raise InputError(f"{path} is {message}.")
    if is_video(file.start):
        raise InputError(f"{path} is a video. Fix: give a file of rows that names it, or a folder of clips.")
    form = next(form for form in FORMATS if form.fits(file))
    if form.records in (json_files.records, csv_files.records):
        with file.text() as text:
            refuse_other_tool(text.read(1 << 14), path)
    return Table(form.records(file), file.home, form.uniform, file.class_names, name, form.is_sheet)
