"""The fields of a JSON answer. They are read and changed in its text, so that all else keeps its spelling."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_OPENING = re.compile(r"\s*(```\w*\s*)?(?=\{)")
_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class Field(NamedTuple):
    path: tuple[str, ...]
    source: str  # its value, as JSON text

    @property
    def value(self) -> Any:
        return json.loads(self.source)

    @property
    def text(self) -> str:
        """The value as a cell shows it. A number keeps its spelling, so 1.50 does not become 1.5."""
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
    """Returns None unless the whole answer is one JSON object, which may be in a Markdown fence."""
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
    """Yields those of the valid JSON value at `start`, if it is an object."""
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
