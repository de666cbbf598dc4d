"""Makes dataclass fields that describe themselves, so that one declaration gives a flag, a YAML key and checks."""

import math
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field
from typing import Any

from .errors import InputError
from .system.console import warn


@dataclass(frozen=True)
class Option:
    """Says what a setting is for, and which values it may take."""

    help: str
    group: str
    choices: tuple[Any, ...] = ()
    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    is_text: bool = False  # its items are a user's words, and not names that commas may part
    aliases: tuple[str, ...] = ()  # other flags, such as mlx-vlm's
    usual: Any = None  # what None stands for, unless a starting adapter or the objective has its own
    shapes_result: bool = True  # if so, a run cannot be continued with another value


def option(default: Any, help: str, group: str, **rules: Any) -> Any:
    metadata = {"option": Option(help, group, **rules)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(spec: Field[Any]) -> Any:
    """Returns the first type that the annotation names, without its parameters."""
    first = typing.get_args(spec.type)[0] if isinstance(spec.type, types.UnionType) else spec.type
    return typing.get_origin(first) or first


def item_type(spec: Field[Any]) -> Any:
    """Returns the type of a sequence's items, or None for any other field."""
    return typing.get_args(spec.type)[0] if value_type(spec) is Sequence else None


def checked(spec: Field[Any], value: Any) -> Any:
    """Returns the value in its plain form, or refuses it. A number may come as text, since YAML reads 1e-4 so."""
    rules: Option = spec.metadata["option"]
    if value is None and spec.default is None:
        return value
    kind, item = value_type(spec), item_type(spec)
    try:
        result: Any
        if rules.is_text:
            result = tuple(_convert(str, text) for text in ([value] if isinstance(value, str) else value))
        else:
            result = _convert(kind, value) if item in (None, str) else _items(item, value)
    except (TypeError, ValueError, OverflowError):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        wanted |= {Mapping: "role=column pairs", Sequence: f"a list of {'numbers' if item is float else 'names'}"}
        expected = "a list of texts, each in quotes" if rules.is_text else wanted[kind]
        raise InputError(f"{flag(spec.name)} must be {expected}, not {value!r}.") from None
    for broken, expected in (
        (rules.choices and result not in rules.choices, f"one of {', '.join(map(str, rules.choices))}"),
        (rules.least is not None and result < rules.least, f"at least {rules.least}"),
        (rules.most is not None and result > rules.most, f"at most {rules.most}"),
        (rules.above is not None and result <= rules.above, f"above {rules.above}"),
        (rules.below is not None and result >= rules.below, f"below {rules.below}"),
    ):
        if broken:
            raise InputError(f"{flag(spec.name)} must be {expected}, not {value!r}.")
    return result


def _items(kind: Any, value: Any) -> tuple[Any, ...]:
    """Reads a list of numbers, which mlx-vlm's flag puts in brackets, or a list of names and functions."""
    found: list[Any] = []
    for item in [value] if isinstance(value, str | int | float) or callable(value) else value:
        if kind is float:
            words = item.strip("[] ").replace(",", " ").split() if isinstance(item, str) else [item]
            found += [_convert(float, word) for word in words]
        else:
            found += [item] if callable(item) else _convert(Sequence, [item])
    return tuple(found)


def _convert(kind: Any, value: Any) -> Any:
    if (kind is bool) != isinstance(value, bool):
        raise TypeError
    if kind is bool:
        return value
    if kind is str:
        return os.fspath(value)
    if kind in (int, float):
        number = float(value)
        if not math.isfinite(number) or number != kind(number):
            raise ValueError
        return value if type(value) is kind else kind(number)
    if isinstance(value, Mapping):
        if kind is not Mapping:
            raise TypeError
        return dict(value)
    items = [value] if isinstance(value, str) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise TypeError
    # A column's name may hold a comma, so pairs part only before the next `role=`.
    separator = r",(?=\s*(?:\w+=|,|$))" if kind is Mapping else ","
    words = [word.strip() for item in items for word in re.split(separator, item) if word.strip()]
    if kind is not Mapping:
        return tuple(words)
    pairs: dict[str, str] = {}
    for role, column in (word.split("=", 1) for word in words):
        if pairs.get(role, column) != column:
            warn(f"--columns gives {role} twice. {column!r} is used, and {pairs[role]!r} is not.")
        pairs[role] = column
    return pairs
