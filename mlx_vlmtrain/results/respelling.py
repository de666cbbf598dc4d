"""Tells what a spreadsheet does to a cell by itself from what a person does.

The test has a direction: a spreadsheet makes 7 of 007, and never 007 of 7. Where either could have made a change, it
is taken for the spreadsheet's, so that a guess does not pass for a correction.
"""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from decimal import ROUND_DOWN, ROUND_HALF_EVEN, ROUND_HALF_UP, Context, Decimal
from typing import NamedTuple

from .cells import could_run, unguarded

_TRUTHS = {
    "true": ("TRUE", "True", "WAHR", "VRAI", "VERDADERO", "VERDADEIRO", "VERO", "WAAR", "PRAWDA", "SANT", "ИСТИНА"),
    "false": ("FALSE", "False", "FALSCH", "FAUX", "FALSO", "ONWAAR", "FAŁSZ", "FALSKT", "ЛОЖЬ"),
}
_FORMULA_ERROR = re.compile(r"#[^\W\d]+[?!]|Err:\d+")
_CODE_PAGES = ("utf-8", "cp1252", "cp1250", "cp1251", "mac_roman")

_UNIT = re.compile(r"\s*[%$€£¥₹]\s*")
_SIGNED = re.compile(r"[+-]?([\d.,' \xa0\u202f]{1,400}?)(?:[eE]([+-]?\d{1,3}))?-?")
_GENERAL = re.compile(r"-?(0|[1-9]\d*)([.,]\d*[1-9])?")  # how a number with no format is shown
SCIENTIFIC = re.compile(r"-?\d([.,]\d+)?[eE][+-]\d{2,3}")
_FEWEST_DIGITS, _MOST_DIGITS = 9, 15  # that are left of a long number with no format

_TIME = re.compile(r"(.*?)(?:\A|[ T,]+)(\d{1,4}):(\d\d?)(?::(\d\d)(?:[.,]\d+)?)?\s*([AP]M)?", re.IGNORECASE)
_MONTHS = (  # how their names begin, in English, German, French, Spanish, Italian, Portuguese, Dutch and Polish
    *("jan ene gen sty", "feb fév fev lut", "mar mär mrz mrt", "apr avr abr kwi", "may mai mag mei maj"),
    *("jun juin giu cze", "jul juil lug lip", "aug aoû ago sie", "sep set wrz", "oct okt ott out paź", "nov lis"),
    "dec dez déc dic gru",
)
_ISO_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)")
_LOCAL_DATE = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)")


class _Day(NamedTuple):
    year: str  # as it is written, which may be not at all
    month: int
    day: int


def is_respelling(cell: str, written: str, is_day_first: bool | None = None) -> bool:
    """Says whether `cell` may be what became of `written` in a sheet that nobody edited."""
    if cell == written:
        return True
    cell, written = _tidy(cell), _tidy(written)
    if written in (cell, _tidy(unguarded(cell)), f"'{cell}"):
        return True
    if could_run(written) and (cell == f"={written}" or _FORMULA_ERROR.fullmatch(cell)):
        return True
    return (
        cell in _TRUTHS.get(written.lower(), ())
        or _is_recoded(unguarded(cell), written)
        or _is_same_number(cell, written)
        or _is_serial_of(cell, written)
        or _is_same_moment(cell, written, is_day_first)
    )


def as_meant(cell: str, written: str, is_day_first: bool | None) -> str:
    """Returns `written`, or else the edit, in the spelling of `written` where the spreadsheet chose another."""
    if is_respelling(cell, written, is_day_first):
        return written
    cell = unguarded(cell).replace("\r\n", "\n").strip()
    if is_day_first is not None and _ISO_DATE.fullmatch(written) and (date := _LOCAL_DATE.fullmatch(cell)):
        day, month = (int(date[1]), int(date[2]))[:: 1 if is_day_first else -1]
        if 0 < month <= 12:
            return f"{written[: 4 - len(date[3])]}{date[3]}-{month:02}-{day:02}"
    if written in _TRUTHS and (truth := truth_of(cell)):
        return truth
    return cell


def truth_of(cell: str) -> str | None:
    """Returns true or false as JSON has them, if the cell is either."""
    return next((truth for truth, names in _TRUTHS.items() if cell.strip().upper() in names), None)


def puts_day_first(pairs: Iterable[tuple[str, str]]) -> bool | None:
    """Says how the spreadsheet writes dates, if these cells and what was written in them show that."""
    orders = set()
    for cell, written in pairs:
        iso, local = _ISO_DATE.fullmatch(written), _LOCAL_DATE.fullmatch(cell)
        if iso and local and int(iso[3]) > 12 and is_respelling(cell, written):
            orders.add(int(local[1]) > 12)
    return orders.pop() if len(orders) == 1 else None


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).strip()


def _is_recoded(cell: str, written: str) -> bool:
    """Returns whether the cell is the text with characters lost to a code page, or read in the wrong one."""
    if written.isascii():
        return False
    lost = "".join(re.escape(mark) if mark.isascii() else f"[{mark}?_\ufffd]" for mark in _in_units(written, cell))
    return bool(re.fullmatch(lost, cell)) or not _encodings(cell).isdisjoint(_encodings(written))


def _in_units(written: str, cell: str) -> str:
    """Doubles each emoji if the cell's length calls for it, since Windows loses one as two characters."""
    return written if len(cell) == len(written) else "".join(mark * (1 + (mark > "\uffff")) for mark in written)


def _encodings(text: str) -> set[bytes]:
    found = set()
    for name in _CODE_PAGES:
        with suppress(UnicodeError):
            found.add(text.encode(name))
    return found


def _is_same_number(cell: str, written: str) -> bool:
    if re.fullmatch(r"-?\d+(\.\d+)?", written) and cell == (
        written.replace(".", ",") if "." in written else f"{written}.0"
    ):
        return True
    units = [[unit.strip() for unit in _UNIT.findall(text)] for text in (cell, written)]
    cell, written = _UNIT.sub("", cell), _UNIT.sub("", written)
    if units[0] != units[1]:
        return False
    if units[0] and re.search(r"[.,]\d\d\)?\Z", cell):  # money and percentages get two decimals
        return not set(_numbers(cell)).isdisjoint(_numbers(written))
    if not (SCIENTIFIC.fullmatch(cell) or _GENERAL.fullmatch(cell)):
        return False
    shown = Decimal(cell.replace(",", "."))
    digits = len(shown.as_tuple().digits)
    is_rounded = (
        SCIENTIFIC.fullmatch(cell) or (digits >= _FEWEST_DIGITS and shown != int(shown)) or digits > _MOST_DIGITS
    )
    contexts = [
        Context(min(digits, _MOST_DIGITS), rounding) for rounding in (ROUND_HALF_UP, ROUND_HALF_EVEN, ROUND_DOWN)
    ]
    contexts = contexts[: 3 if digits >= _MOST_DIGITS else 2] if is_rounded else []
    return any(shown in (number, *(context.plus(number) for context in contexts)) for number in _numbers(written))


def _numbers(text: str) -> list[Decimal]:
    """Returns what the text is worth with a decimal point, and with a decimal comma."""
    is_bracketed = text.startswith("(") and text.endswith(")")
    parts = _SIGNED.fullmatch(text[1:-1] if is_bracketed else text)
    if parts is None:
        return []
    sign, found = "-" if is_bracketed or "-" in (text[0], text[-1]) else "", []
    for point, comma in ((".", ","), (",", ".")):
        whole, _, fraction = parts[1].partition(point)
        is_whole = re.fullmatch(rf"\d*|[1-9]\d?\d?([{comma}' \xa0\u202f]\d{{3}})+", whole)
        if is_whole and re.fullmatch(r"\d*", fraction) and whole + fraction:
            found.append(Decimal(f"{sign}{''.join(filter(str.isdecimal, whole))}.{fraction}e{parts[2] or 0}"))
    return found


def _is_serial_of(cell: str, written: str) -> bool:
    """Returns whether the cell is a date that has lost its format, and shows as the days since the end of 1899."""
    is_serial = len(cell) == 5 and cell.isdecimal()
    return is_serial and str(datetime.date(1899, 12, 30) + datetime.timedelta(int(cell))) == written


def _is_same_moment(cell: str, written: str, is_day_first: bool | None) -> bool:
    (date, seconds), (own_date, own_seconds) = _date_and_time(cell), _date_and_time(written)
    if not date or not own_date:
        return date == own_date and seconds == own_seconds
    if seconds not in (own_seconds, own_seconds - own_seconds % 60):
        return False
    # Spreadsheets write three numbers, or the short name of a month as in 5-Mar-24 and 05. Mär.
    if not re.fullmatch(r"\d+([-/.] ?\d+){2}\.?|(\d+(-|\. ?))?[^\W\d]{3,5}\.?(-\d+)?|[^\W\d]{3} \d\d", date):
        return False
    marks = {re.sub(r"\d", "", text) if _LOCAL_DATE.fullmatch(text) else text for text in (date, own_date)}
    if len(marks) == 1:  # the order in which a spreadsheet reads a day and a month is the one in which it writes them
        pairs = [(_days(date, order), _days(own_date, order)) for order in (True, False)]
    else:
        pairs = [(_days(date, is_day_first), _days(own_date, None))]
    return any(_is_same_day(one, other) for days, own_days in pairs for one in days for other in own_days)


def _date_and_time(text: str) -> tuple[str, int]:
    """Returns the text before any time of day, and that time in seconds."""
    time = _TIME.fullmatch(text) if len(text) < 64 else None
    if time is None:
        return text, 0 if text else -1
    hours = int(time[2]) % 12 + 12 * (time[5].upper() == "PM") if time[5] else int(time[2])
    return time[1], hours * 3600 + int(time[3]) * 60 + int(time[4] or 0)


def _days(text: str, is_day_first: bool | None) -> list[_Day]:
    """Returns each day that the text could name."""
    parts = re.findall(r"\d+|[^\W\d]+", text) if re.fullmatch(r"\w[\w\s,./-]{2,31}", text) else []
    orders = {3: ("ymd", "dmy", "mdy"), 2: ("dm", "md", "my", "ym")}.get(len(parts), ())
    days = []
    for order in orders:
        given = {"y": "", "d": "1"} | dict(zip(order, parts))
        year, month, day = given["y"], given["m"], given["d"]
        if month.isdecimal() and order == {True: "mdy", False: "dmy", None: ""}[is_day_first]:
            continue
        is_year = not year or (year.isdecimal() and len(year) in ((4,) if order[0] == "y" else (1, 2, 4)))
        starts = (number for number, names in enumerate(_MONTHS, 1) if month.lower().startswith(tuple(names.split())))
        number = int(month) if month.isdecimal() else next(starts, 0)
        if is_year and 0 < number <= 12 and day.isdecimal() and 0 < int(day) <= 31:
            days.append(_Day(year, number, int(day)))
    return days


def _is_same_day(one: _Day, other: _Day) -> bool:
    """Compares two days. A date with no year is given the current one, and is shown with or without it."""
    digits = 4 if len(one.year) == len(other.year) == 4 else 2
    return one[1:] == other[1:] and (not other.year or one.year[-digits:] == other.year.zfill(2)[-digits:])
