"""Excel workbooks. A cell is the text that it shows, and a merged cell counts in every row that it spans."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from ....errors import InputError, RowError
from ... import limits
from ...conversation import Place
from ..columns import NAMES, listed, plain
from ..kinds import is_image
from ..pictures import names_pictures
from ..source import Record
from ..splits import kind_of
from .data_file import DataFile
from .headers import HEADER_WITHIN, header_hits, header_index, refuse_repeats, without_trailing_blanks

SUFFIXES = (".xlsx", ".xlsm")
_DIGITS = re.compile(r'((?:"[^"]*"|\[[^\]]*\]|[\\_*].|[^"\[\\_*#0?])*)([#0?,]+)(?:\.([0#?]*))?(.*)')
_DECORATION = re.compile(r'"([^"]*)"|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|\\(.)|[_*].')

Rows = dict[int, list[str | RowError]]  # by number; only those that hold something


def fits(file: DataFile) -> bool:
    return file.start.startswith(b"PK\x03\x04")


def records(file: DataFile) -> Iterator[Record]:
    sheets, has_pictures = _load(file)
    chosen = _choose(sheets, file)
    for title in chosen:
        name = f"{file.name}[{title}]" if len(sheets) > 1 else file.name
        found = list(_records(sheets[title], name, file))
        if has_pictures and not any(_names_a_picture(row) for _, row in found if isinstance(row, dict)):
            cause = f"{file.name} has pictures pasted into it, which cannot be tied to rows"
            file.reading.leftovers.stop("pasted-pictures", cause, "save them as files, and name those in a column")
        split = {"split": title} if len(chosen) > 1 else {}
        yield from ((where, row | split if isinstance(row, dict) else row) for where, row in found)


def _load(file: DataFile) -> tuple[dict[str, Rows], bool]:
    """The sheets that hold something, and whether there are pictures too."""
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(file.path) as archive:
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        if "xl/workbook.xml" not in sizes:
            fix = "export a Numbers or OpenDocument sheet as .xlsx or CSV, or end an archive's name with .zip"
            raise InputError(f"{file.path} is not an Excel workbook. Fix: {fix}.")
        if sum(size for name, size in sizes.items() if not name.startswith("xl/media/")) > limits.MAX_SHEET_BYTES:
            cause = f"{file.path} unpacks to more than the limit of {limits.MAX_SHEET_BYTES // limits.MB} MB"
            raise InputError(f"{cause}. Fix: save it as CSV.")
        with file.path.open("rb") as stream, warnings.catch_warnings(action="ignore"):  # of styles that it lacks
            shown, typed = (openpyxl.load_workbook(stream, data_only=values) for values in (True, False))
        sheets = {sheet.title: _rows(sheet, typed[sheet.title]) for sheet in shown.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl raises many types for a damaged file
        raise InputError(f"{file.path} is damaged ({error}). Fix: open it, and save it again.") from error
    return {title: rows for title, rows in sheets.items() if rows}, any(name.startswith("xl/media/") for name in sizes)


def _rows(sheet: Any, typed: Any) -> Rows:
    # `iter_rows` would make a cell for every place up to the last that has a style, which can be the millionth row.
    cells = {place: _text(cell, typed._cells.get(place)) for place, cell in sheet._cells.items()}
    for merged in sheet.merged_cells.ranges:
        for number in range(merged.min_row + 1, merged.max_row + 1):
            cells[number, merged.min_col] = cells.get((merged.min_row, merged.min_col), "")
    rows: Rows = {}
    for (number, column), text in sorted(cells.items()):
        if text:
            row = rows.setdefault(number, [])
            row += [*[""] * (column - 1 - len(row)), text]
    return rows


def _text(cell: Any, typed: Any) -> str | RowError:
    value = cell.value
    if cell.data_type == "e":
        return RowError("broken cell", f"{cell.coordinate} holds the error {value}", "correct its formula")
    if value is None and cell.data_type == "n" and typed is not None and typed.data_type == "f":
        cause = f"{cell.coordinate} is a formula that was never computed"
        return RowError("broken cell", cause, "open the file in a spreadsheet program, and save it")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    text = "" if value is None else str(value).replace("_x000D_", "\r")  # how Excel stores a carriage return
    return re.sub(r"\r\n?", "\n", text)


def _number_text(value: float, form: str) -> str:
    """1.5 under `0.00` is 1.50, and 7 under `000` is 007. Fractions and exponents are written as plain numbers."""
    number, sections = Decimal(f"{value:.15g}"), form.split(";")  # Excel keeps 15 digits
    has_own_sign = value < 0 and len(sections) > 1
    parts = _DIGITS.fullmatch(sections[has_own_sign])
    if parts is None or re.search(r"[#0?]", _DECORATION.sub("", parts[4])):
        return str(value) if isinstance(value, int) else f"{number:f}"
    before, after = (_DECORATION.sub(lambda found: "".join(found.groups("")), parts[index]) for index in (1, 4))
    whole, decimals = parts[2], parts[3] or ""
    number *= 100 if "%" in _DECORATION.sub("", parts[4]) else 1
    rounded = abs(number).quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    digits, _, fraction = (f"{rounded:,f}" if "," in whole else f"{rounded:f}").partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    sign = "-" if value < 0 and not has_own_sign else ""
    return f"{sign}{before}{digits.zfill(whole.count('0'))}{'.' if fraction else ''}{fraction}{after}".strip()


def _choose(sheets: dict[str, Rows], file: DataFile) -> list[str]:
    """One sheet, or several that are named as splits."""
    reading, known = file.reading, file.reading.options.known_columns()
    wanted = reading.use("subset") or (
        reading.options.trained_subset if reading.options.trained_subset in sheets else None
    )
    if wanted in sheets:
        return [wanted]
    if wanted and reading.folder is None:
        raise InputError(f"{file.name} has no sheet {wanted!r}. Fix: give --hf-dataset-config one of {listed(sheets)}.")
    titles = [title for title in sheets if not reading.leftovers.is_ignored(title)]
    hits = {title: header_hits(_header(sheets[title], known)[1], known) for title in titles}
    chosen = [title for title in titles if hits[title] == max(hits.values())]
    if len(chosen) > 1 and not all(map(kind_of, chosen)):
        cause = f"{file.name} has rows in several sheets: {listed(chosen)}"
        raise InputError(
            f"{cause}. Fix: choose one with --hf-dataset-config, or give each as a source with a `subset`."
        )
    for title in titles:
        if title not in chosen:
            reading.leftovers.add("sheet", title, file.name)
    return chosen


def _header(rows: Rows, known: frozenset[str]) -> tuple[int, list[str]]:
    numbers = list(rows)[:HEADER_WITHIN]
    opening = [[str(cell).strip() for cell in rows[number]] for number in numbers]
    index = header_index(opening, known)
    return numbers[index], without_trailing_blanks(opening[index])


def _records(rows: Rows, name: str, file: DataFile) -> Iterator[Record]:
    known = file.reading.options.known_columns()
    first, names = _header(rows, known)
    refuse_repeats(names, known, Place(name, first))
    width = max(len(cells) for number, cells in rows.items() if number >= first)
    names = [(names[index] if index < len(names) else "") or f"column {index + 1}" for index in range(width)]
    for number, cells in rows.items():
        row = {column: cells[index] if index < len(cells) else "" for index, column in enumerate(names)}
        fault = next(
            (cell for column, cell in row.items() if isinstance(cell, RowError) and plain(column) in known), None
        )
        if number > first and cells != rows[first] and "".join(map(str, cells)).strip():
            yield (
                Place(name, number),
                fault or {column: cell if isinstance(cell, str) else "" for column, cell in row.items()},
            )


def _names_a_picture(row: dict[str, str]) -> bool:
    usual = ("id", *" ".join(NAMES["image"]).split())
    return any(
        is_image(cell) or (cell and (plain(name) in usual or names_pictures(name))) for name, cell in row.items()
    )
