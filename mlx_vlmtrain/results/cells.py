"""Writes results as cells for a spreadsheet. No cell can run as a formula, and a JSON answer's fields become columns.

Fields are read and changed in the answer's text, so that everything else keeps its spelling.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

FIRST = ("where", "images", "question", "answer", "confidence", "checked")
LAST = ("truncated", "error", "original")
OURS = (*FIRST, "id", "system", "boxes", "field_confidence", *LAST)
SCORES = ("score", "rejected", "rejected_score")  # the columns that a reward model adds
AUDITS = ("rank", "given", "suspicion", "field")  # and those that `audit` does
LABELS = ("split",)  # and that which `review` does
PER_FIELD = ("confidence.", "suspicion.")  # these begin the name of a column that has a number for one field
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?")
_OPENING = re.compile(r"\s*(```\w*\s*)?(?=\{)")
_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def could_run(text: str) -> bool:
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return is_formula and not _NUMBER.fullmatch(text)


def guarded(text: str) -> str:
    """Puts an apostrophe, which tells a spreadsheet that text follows, before text that could run as a formula."""
    return f"'{text}" if could_run(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and could_run(text[1:]) else text


def csv_line(cells: Sequence[Any], delimiter: str = ",") -> str:
    line = io.StringIO()
    # Quotes keep a cell whole where a spreadsheet splits at semicolons, which could start a formula.
    csv.writer(line, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerow(guarded(as_text(cell)) for cell in cells)
    return line.getvalue()


def paths_cell(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else as_text(list(paths) or None)


def column_of(field: str, taken: Sequence[str] = ()) -> str:
    """Returns the name of the column for a field of the answer, in a file that also has the columns `taken`."""
    name = field.strip().casefold()
    return f"answer.{field}".strip() if name in ("", *OURS, *taken) or name.startswith(PER_FIELD) else field.strip()


def field_cells(answer: str, taken: Sequence[str] = ()) -> dict[str, str]:
    return {column_of(name, taken): field.text for name, field in fields_in(answer).items()}


def per_field_cells(
    prefix: str, answer: str, values: Mapping[str, float], worst: Callable[[list[float]], float]
) -> dict[str, float]:
    """Returns a number for each field's column. A list is one column, which has the `worst` of its items'."""
    found: dict[str, float] = {}
    for name in fields_in(answer):
        own = [value for path, value in values.items() if f"{path}.".startswith(f"{normalize('NFC', name)}.")]
        found |= {prefix + name.strip(): worst(own)} if own else {}
    return found


class Field(NamedTuple):
    """A field is a value in a JSON answer that has no fields of its own."""

    path: tuple[str, ...]
    source: str  # its value, as JSON text

    @property
    def value(self) -> Any:
        return json.loads(self.source)

    @property
    def text(self) -> str:
        """Returns the value as a cell shows it. A number keeps its spelling, so 1.50 does not become 1.5."""
        value = self.value
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else self.source


class _Member(NamedTuple):
    key: str
    start: int
    value_start: int
    end: int


def opens_an_object(answer: str) -> bool:
    return _OPENING.match(answer) is not None


def object_start(answer: str) -> int | None:
    """Returns where the JSON object starts, or None unless it is the whole answer, apart from a Markdown fence."""
    opening = _OPENING.match(answer)
    if opening is None:
        return None
    try:
        _, end = _DECODER.raw_decode(answer, opening.end())
    except (ValueError, RecursionError):
        return None
    return opening.end() if answer[end:].strip() == ("```" if opening[1] else "") else None


def fields_in(answer: str) -> dict[str, Field]:
    """Returns the fields by names such as `shop.name`. A list is one field."""
    start = object_start(answer)
    members = [] if start is None else list(_members(answer, start))
    waiting: list[tuple[tuple[str, ...], _Member]] = [((), member) for member in reversed(members)]
    fields = {}
    while waiting:
        parents, member = waiting.pop()
        path, inner = (*parents, member.key), list(_members(answer, member.value_start))
        waiting += [(path, child) for child in reversed(inner)]
        if not inner:
            fields[".".join(path)] = Field(path, answer[member.value_start : member.end])
    return fields


def with_field(answer: str, field: Field, later: Sequence[tuple[str, ...]]) -> str:
    """Sets a field of an answer that is an object. A new key goes before those of the `later` paths."""
    start = object_start(answer)
    assert start is not None
    for depth, key in enumerate(field.path):
        source = field.source
        for inner in reversed(field.path[depth + 1 :]):
            source = f"{{{json.dumps(inner, ensure_ascii=False)}: {source}}}"
        members = list(_members(answer, start))
        own = next((member for member in reversed(members) if member.key == key), None)
        if own is None:
            break
        if depth == len(field.path) - 1 or answer[own.value_start] != "{":
            return answer[: own.value_start] + source + answer[own.end :]
        start = own.value_start
    entry = f"{json.dumps(key, ensure_ascii=False)}: {source}"
    if not members:
        return answer[: start + 1] + entry + answer[start + 1 :]
    comma = "," + (answer[start + 1 : members[0].start] or " ")  # which keeps any indentation
    following = {path[: depth + 1] for path in later}
    at = next((member.start for member in members if (*field.path[:depth], member.key) in following), None)
    if at is None:
        return answer[: members[-1].end] + comma + entry + answer[members[-1].end :]
    return answer[:at] + entry + comma + answer[at:]


def _members(text: str, start: int) -> Iterator[_Member]:
    """Yields the members of the valid JSON value at `start`, if it is an object."""
    at = _after_gap(text, start + 1)
    while text[start] == "{" and text[at] != "}":
        key, key_end = _DECODER.raw_decode(text, at)
        value_start = _after_gap(text, key_end)
        _, end = _DECODER.raw_decode(text, value_start)
        yield _Member(key, at, value_start, end)
        at = _after_gap(text, end)


def _after_gap(text: str, at: int) -> int:
    gap = _BETWEEN.match(text, at)
    return gap.end() if gap else at
