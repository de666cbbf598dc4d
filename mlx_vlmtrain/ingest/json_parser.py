"""One JSON value at a time, within the limits of a row."""

import json
from typing import Any

from ..errors import RowError
from ..system import limits


class SpelledNumber(float):
    """A JSON number that remembers its spelling: the answer 1.50 is not 1.5."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


class JsonParser:
    """Parses one value at a time. Syntax errors are JSONDecodeError; passed limits are RowError."""

    def __init__(self) -> None:
        self._decoder = json.JSONDecoder(strict=False, parse_float=SpelledNumber, object_pairs_hook=self._object)
        self._repeated: str | None = None

    def parse_at(self, text: str, start: int) -> tuple[Any, int]:
        """The value and its end. A value that parses but cannot be used comes back as a RowError."""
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
        """Text that is exactly one value. Every fault is a RowError."""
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


def check_value_count(text: str) -> None:
    """Before parsing, which is what takes the memory."""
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
