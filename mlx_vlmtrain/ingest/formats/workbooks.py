"""Reads Excel workbooks. A cell is the text that it shows, and a merged cell counts in every row that it spans."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import islice
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

from xlfmt import format_value

from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system import limits
from ..columns import NAMES, listed, plain
from ..kinds import is_image
from ..media_finder import names_pictures
from ..source import Record, Used
from ..splits import split_kind
from .data_file import DataFile, FileFormat
from .headers import HEADER_WITHIN, Header, check_header, header_hits, header_of

Cells = list[str | RowError]
Rows = dict[int, Cells]  # by number; only those that hold something
# Excel shows its built-in dates, and month names under a locale, in the way of the machine that opens the file.
_LOCAL_DATE = re.compile(
    r"mm-dd-yy|d-mmm(-yy)?|mmm-yy|m/d/yy h:mm|\[\$-(?!0?409|0?809|en-).*(mmm|ddd).*", re.IGNORECASE
)


def _read(file: DataFile) -> Iterator[Record] | None:
    return _book_records(file) if file.start.startswith(b"PK\x03\x04") else None


def _book_records(file: DataFile) -> Iterator[Record]:
    """Yields the rows of the chosen sheets. Only the first rows of the others are read."""
    with _opened(file) as (book, archive):
        openings = {sheet.title: dict(islice(_rows(sheet), HEADER_WITHIN)) for sheet in book.worksheets}
        headers = {title: _header(rows, file) for title, rows in openings.items() if rows}
        sheets = {title: _whole_sheet(book[title], archive) for title in _choose(headers, file)}
        has_pictures = any(name.startswith("xl/media/") for name in archive.namelist())
    for title, rows in sheets.items():
        found = list(_records(rows, f"{file.name}[{title}]" if len(headers) > 1 else file.name, file))
        if has_pictures and not any(_names_a_picture(row) for _, row in found if isinstance(row, dict)):
            cause = f"{file.name} has pictures pasted into it, which cannot be tied to rows"
            file.reading.unused_inputs.stop("pasted-pictures", cause, "save them as files, and name those in a column")
        split = {"split": title} if len(sheets) > 1 else {}
        yield from ((where, row | split if isinstance(row, dict) else row) for where, row in found)


@contextmanager
def _opened(file: DataFile) -> Iterator[tuple[Any, zipfile.ZipFile]]:
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(file.path) as archive, file.path.open("rb") as stream:
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
            if "xl/workbook.xml" not in sizes:
                fix = "export a Numbers or OpenDocument sheet as .xlsx or CSV, or end an archive's name with .zip"
                raise InputError(f"{file.path} is not an Excel workbook. Fix: {fix}.")
            if sum(size for name, size in sizes.items() if not name.startswith("xl/media/")) > limits.MAX_SHEET_BYTES:
                cause = f"{file.path} unpacks to more than the limit of {limits.MAX_SHEET_BYTES // limits.MB} MB"
                raise InputError(f"{cause}. Fix: save it as CSV.")
            with (
                warnings.catch_warnings(action="ignore"),  # of styles that it lacks
                closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book,
            ):
                yield book, archive
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises many types for a damaged file
        raise InputError(f"{file.path} is damaged ({error}). Fix: open it, and save it again.") from error


def _rows(sheet: Any) -> Iterator[tuple[int, Cells]]:
    sheet.reset_dimensions()  # which some programs write wrongly
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = ["" if cell.value is None else _shown_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _whole_sheet(sheet: Any, archive: zipfile.ZipFile) -> Rows:
    """Returns a sheet's rows, with merged cells filled in and with formulas that were never computed as faults.

    openpyxl's streaming reader reports neither, so the sheet's XML is read for them.
    """
    from openpyxl.utils.cell import coordinate_to_tuple

    rows = dict(_rows(sheet))

    def put(number: int, column: int, text: str | RowError) -> None:
        cells = rows.setdefault(number, [])
        cells += [""] * (column - len(cells))
        cells[column - 1] = text

    with archive.open(_file_of(sheet.title, archive)) as stream:
        for _, element in ElementTree.iterparse(stream):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and len(element) and element[0].tag.endswith("}f") and element.get("t", "n") == "n":
                if not element.findtext("{*}v"):
                    cause = f"{element.get('r')} is a formula that was never computed"
                    fault = RowError("broken cell", cause, "open the file in a spreadsheet program, and save it")
                    put(*coordinate_to_tuple(element.attrib["r"]), fault)
            elif tag == "mergeCell":
                corners = [coordinate_to_tuple(corner) for corner in element.attrib["ref"].split(":")]
                (top, left), bottom = corners[0], corners[-1][0]
                for text in filter(None, rows.get(top, [])[left - 1 : left]):
                    for number in range(top + 1, bottom + 1):
                        put(number, left, text)
            elif tag == "row":
                element.clear()
    return dict(sorted(rows.items()))


def _file_of(title: str, archive: zipfile.ZipFile) -> str:
    book, links = (
        ElementTree.fromstring(archive.read(f"xl/{name}")) for name in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    sheet = next(sheet for sheet in book.iterfind("{*}sheets/*") if sheet.get("name") == title)
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    target = next(item.attrib["Target"] for item in links if item.get("Id") == link)
    return str(PurePosixPath("/xl", target)).lstrip("/")


def _choose(headers: dict[str, Header], file: DataFile) -> list[str]:
    """Returns the title of one sheet, or those of several that are named as splits."""
    reading, known = file.reading, file.reading.options.known_columns()
    wanted = reading.use(Used.SUBSET) or (
        reading.options.trained_subset if reading.options.trained_subset in headers else None
    )
    if wanted in headers:
        return [wanted]
    if wanted and reading.folder is None:
        raise InputError(
            f"{file.name} has no sheet {wanted!r}. Fix: give --hf-dataset-config one of {listed(headers)}."
        )
    titles = [title for title in headers if not reading.unused_inputs.is_ignored(title)]
    hits = {title: header_hits(headers[title].names, known) for title in titles}
    chosen = [title for title in titles if hits[title] == max(hits.values())]
    if len(chosen) > 1 and not all(map(split_kind, chosen)):
        cause = f"{file.name} has rows in several sheets: {listed(chosen)}"
        raise InputError(
            f"{cause}. Fix: choose one with --hf-dataset-config, or give each as a source with a `subset`."
        )
    for title in titles:
        if title not in chosen:
            reading.unused_inputs.add("sheet", title, file.name)
    return chosen


def _header(rows: Rows, file: DataFile) -> Header:
    opening = islice(rows.values(), HEADER_WITHIN)
    return header_of([[cell.strip() if isinstance(cell, str) else "#" for cell in cells] for cells in opening], file)


def _records(rows: Rows, name: str, file: DataFile) -> Iterator[Record]:
    header, numbers = _header(rows, file), list(rows)
    top = numbers[header.first_row - header.is_written]
    width = max(len(rows[number]) for number in numbers if number >= top)
    names = [*header.names, *[""] * (width - len(header.names))]
    filled = {index for number in numbers if number >= top for index, cell in enumerate(rows[number]) if cell}
    columns = {index: names[index] or f"column {index + 1}" for index in sorted(filled)}
    check_header(header._replace(names=list(columns.values())), Place(name, top), file)
    if top > 1:
        file.reading.note(f"{'header on' if header.is_written else 'rows from'} line {top}")
    known = file.reading.options.known_columns()
    for number in numbers[header.first_row :]:
        cells = rows[number]
        row = {column: cells[index] if index < len(cells) else "" for index, column in columns.items()}
        fault = next(
            (cell for column, cell in row.items() if isinstance(cell, RowError) and plain(column) in known), None
        )
        if not (header.is_written and cells == rows[top]) and "".join(map(str, cells)).strip():
            yield (
                Place(name, number),
                fault or {column: cell if isinstance(cell, str) else "" for column, cell in row.items()},
            )


def _names_a_picture(row: dict[str, str]) -> bool:
    usual = ("id", *" ".join(NAMES["image"]).split())
    return any(
        is_image(cell) or (cell and (plain(name) in usual or names_pictures(name))) for name, cell in row.items()
    )


def _shown_text(cell: Any) -> str | RowError:
    """Returns the text that a cell shows under its number format."""
    value, form = cell.value, cell.number_format or "General"
    if cell.data_type == "e":
        return RowError("broken cell", f"{cell.coordinate} holds the error {value}", "correct its formula")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", value.replace("_x000D_", "\r"))  # how Excel stores a carriage return
    if isinstance(value, int | float) and form.lower() in ("general", "@"):  # whose digits depend on the column's width
        return str(value) if isinstance(value, int) else f"{Decimal(f'{value:.15g}'):f}"  # Excel keeps 15
    if isinstance(value, datetime.datetime):
        is_day = value.time() == datetime.time()
        if _LOCAL_DATE.fullmatch(form) or (is_day and form.lower().replace("\\", "").startswith("yyyy-mm-dd")):
            return value.isoformat(" ", "minutes") if "h" in form and not is_day else str(value.date())
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    if isinstance(value, datetime.date | datetime.time):  # xlfmt would drop the points of dd.mm.yyyy
        form = re.sub(r'("[^"]*"|\\.|\.0)|\.', lambda found: found[1] or "\\.", form)
    try:
        return " ".join(format_value(value, form).split())  # without the spaces that only line up a column
    except (ArithmeticError, TypeError, ValueError):
        cause = f"{cell.coordinate} holds {value}, which its format {form!r} cannot show"
        return RowError("broken cell", cause, "format the cell as text, and type it again")


FORMAT = FileFormat(_read, (".xlsx", ".xlsm"), is_sheet=True, has_subsets=True)
