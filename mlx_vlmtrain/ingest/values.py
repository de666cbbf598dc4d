"""Reads single values: JSON within the limits of a row, and cells as text, answers or lists."""

import ast
import datetime
import decimal
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import RowError
from ..system import limits

_FORBIDDEN = re.compile("[\0\ud800-\udfff\ufdd0]")  # tokenizers reject surrogates; rendering reserves U+FDD0
_PLAIN = frozenset((str, list, dict, int, bool, type(None)))
_FIELD_BUDGET = 2000  # characters


class SpelledNumber(float):
    """A spelled number remembers how JSON wrote it, since the answer 1.50 is not 1.5."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class JsonParser:
    """This parses one JSON value at a time. Syntax errors are JSONDecodeError, and passed limits are RowError."""

    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(strict=False, parse_float=SpelledNumber, object_pairs_hook=self._object)
        self._repeated: str | None = None

    def parse_at(self, text: str, start: int) -> tuple[Any, int]:
        """Returns the value at `start`, and its end. One that parses but cannot be used is given as a RowError."""
        self._repeated = None
        try:
            value, end = self._decoder.raw_decode(text, start)
        except RecursionError:
            raise too_deep() from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise RowError("broken JSON", "a number has thousands of digits", "put it in quotes") from None
        if self._repeated is not None:
            return RowError("broken JSON", f"the key {self._repeated[:40]!r} appears twice", "keep one of them"), end
        if text.count("[", start, end) + text.count("{", start, end) > limits.MAX_NESTING and _is_too_deep(value):
            return too_deep(), end
        return value, end

    def parse(self, text: str) -> Any:
        """Parses text that is exactly one value. Every fault is raised as a RowError."""
        check_value_count(text)
        try:
            value, end = self.parse_at(text, len(text) - len(text.lstrip()))
            if text[end:].strip() not in ("", ","):
                raise json.JSONDecodeError("Extra data", text, end)
        except json.JSONDecodeError as error:
            raise broken_json(error, error.pos + 1) from None
        if isinstance(value, RowError):
            raise value
        return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            self._repeated = next((key for key, value in pairs if result[key] != value), self._repeated)
        return result


def parsed_texts(texts: Iterable[str]) -> list[Any]:
    """Returns the values of those texts that are sound JSON."""
    parser, found = JsonParser(), []
    for text in texts:
        with suppress(RowError):
            found.append(parser.parse(text))
    return found


def check_value_count(text: str) -> None:
    """Raises if the text has too many values. It is called before parsing, which is what takes the memory."""
    if len(text) > limits.MAX_ROW_VALUES and sum(map(text.count, ",[{")) > limits.MAX_ROW_VALUES:
        raise too_large(f"{limits.MAX_ROW_VALUES:,} JSON values")


def broken_json(error: json.JSONDecodeError, column: int) -> RowError:
    cause = f"the JSON is broken at column {column} ({error.msg.removesuffix(' at').removesuffix(' starting')})"
    return RowError("broken JSON", cause, "check the quotes, commas and brackets there")


def too_large(limit: str) -> RowError:
    return RowError("row too large", f"the row is over the limit of {limit}", "split it, and keep images in files")


def too_deep() -> RowError:
    return RowError("row too deep", f"the row nests more than {limits.MAX_NESTING} levels deep", "flatten it")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True


def native(value: Any) -> Any:
    """Undoes what pandas and NumPy do to cells: arrays for lists, NaN for null."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.floating) and value == value:
        return float(str(value))  # float32(0.1).item() is 0.10000000149
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim < 2):
        value = value.tolist()
    if isinstance(value, tuple):
        return list(value)
    return None if isinstance(value, float) and value != value else value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | dict) and not value)


def has_items(value: Any) -> bool:
    """Returns whether a cell is neither blank nor an empty list, which a CSV file spells out as []."""
    value = native(value)
    return not is_blank(value) and not (isinstance(value, str) and value.strip() == "[]")


def as_text(value: Any, what: str) -> str:
    """Returns a cell as text. Numbers and JSON objects are spelled out, as a model would write them."""
    value = native(value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, SpelledNumber):
        return value.text
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    try:
        return _json_text(value)
    except RecursionError:
        raise too_deep() from None
    except (TypeError, ValueError):
        raise RowError("not text", f"{what} is not text but {type(value).__name__}", "write it as a string") from None


def joined_answer(cells: Mapping[str, Any]) -> str:
    """Returns several cells as one JSON object, in which a blank is null. If all are blank, there is no answer."""
    fields = {name: (cell.strip() or None) if isinstance(cell, str) else cell for name, cell in cells.items()}
    return as_text(fields, "the answer") if any(cell is not None for cell in fields.values()) else ""


def _json_text(value: Any) -> str:
    """Writes JSON as `json.dumps` does, except that a SpelledNumber keeps its spelling."""
    if isinstance(value, SpelledNumber):
        return value.text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json_text, value))}]"
    if isinstance(value, dict):
        keys = (json.dumps({key: 0}, ensure_ascii=False)[1:-2] for key in value)  # each with its colon
        return f"{{{', '.join(key + _json_text(item) for key, item in zip(keys, value.values()))}}}"
    return json.dumps(value, ensure_ascii=False, default=_jsonable)


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise TypeError


def check_text(text: str) -> None:
    found = None if text.isascii() and "\0" not in text else _FORBIDDEN.search(text)
    if found:
        cause = f"the text holds U+{ord(found[0]):04X}, which is not a character, after {text[: found.start()][-20:]!r}"
        raise RowError("invalid text", cause, "remove it, or restore the character that it is a piece of")


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a cell as a list, which may have been written into text as JSON or by Python."""
    value = native(value)
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _parse_cell(value)
    if not isinstance(value, list):
        raise RowError("not a list", f"{what} is {reprlib.repr(value)}, not a list", "write it as a JSON list")
    return value


def _parse_cell(text: str) -> Any:
    try:
        return JsonParser().parse(text)
    except RowError as error:
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if len(text) > 200_000 or re.search(r"""['"]\s+['"]""", text):
            raise
        try:
            return ast.literal_eval(text.strip())  # pandas writes lists with repr()
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise error from None


def looks_like_list(value: Any) -> bool:
    return isinstance(value, str) and re.match(r"""\s*\[\s*(["'{]|\]\s*$)""", value) is not None


def image_values(value: Any) -> list[Any]:
    value = as_list(value, "the images") if looks_like_list(value) else native(value)
    return [item for item in (value if isinstance(value, list) else [value]) if not is_blank(native(item))]


def answers(value: Any) -> list[str]:
    """Returns every distinct right answer in a cell, the most frequent first."""
    if isinstance(value, list):
        if all(isinstance(item, Mapping) and "answer" in item for item in value):  # VQAv2
            value = [item["answer"] for item in value]
        # A list of several numbers is one answer, such as a box; so is a list of objects.
        if len(value) == 1 and isinstance(value[0], int | float):
            value = [as_text(value[0], "the answer")]
        if all(item is None or isinstance(item, str) for item in value):
            return [text for text, _ in Counter(item for item in value if not is_blank(item)).most_common()]
    return [] if is_blank(value) else [as_text(value, "the answer")]


def is_light(value: Any) -> bool:
    """Returns whether a cell is plain data, and small enough to keep beside every row."""
    budget, waiting = _FIELD_BUDGET, [value]
    while waiting and budget >= 0:
        item = waiting.pop()
        if isinstance(item, str):
            budget -= len(item)
        elif isinstance(item, list | dict):
            budget -= 8 * len(item)
            waiting.extend(item.values() if isinstance(item, dict) else item)
        elif not (item is None or isinstance(item, int | float)):
            return False
    return budget >= 0
