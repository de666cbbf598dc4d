"""The text that a workbook's cell shows."""

import datetime
import re
from decimal import Decimal
from typing import Any

from xlfmt import format_value

from ...errors import RowError

# Excel shows its built-in dates, and month names under a locale, in the way of the machine that opens the file.
_LOCAL_DATE = re.compile(
    r"mm-dd-yy|d-mmm(-yy)?|mmm-yy|m/d/yy h:mm|\[\$-(?!0?409|0?809|en-).*(mmm|ddd).*", re.IGNORECASE
)


def shown_text(cell: Any) -> str | RowError:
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
