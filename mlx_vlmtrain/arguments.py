"""This module checks a public call's arguments, so that a slip gets an InputError and not a deep traceback."""

import difflib
import functools
import inspect
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from .errors import ArgumentError

Function = TypeVar("Function", bound=Callable[..., Any])
# This maps an annotation to what a message calls it, and to the class that passes for it.
_KINDS: dict[Any, tuple[str, type]] = {
    int: ("a whole number", numbers.Integral),
    float: ("a number", numbers.Real),
    str: ("text", str),
    os.PathLike[str]: ("a path", os.PathLike),
    types.NoneType: ("None", types.NoneType),
}


def suggestion(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f"Did you mean {near[0]}?" if near else ""


def wrong_type(name: str, value: Any, expected: str) -> ArgumentError:
    return ArgumentError(f"{name} must be {expected}, not {type(value).__name__} {reprlib.repr(value)}.")


def instances(name: str, given: Any, kind: type) -> list[Any]:
    """Returns one or several instances of `kind` as a list. Whatever has all its public names passes for one."""
    items = [] if given is None else list(given) if isinstance(given, list | tuple | Iterator) else [given]
    for item in items:
        if isinstance(item, type) or not all(hasattr(item, member) for member in vars(kind) if member[0] != "_"):
            raise wrong_type(f"Each of {name}", item, f"an instance of a subclass of {kind.__name__}")
    return items


def checked_call(function: Function, title: str = "", check_types: bool = True) -> Function:
    """Checks the names of the arguments, and the types of those that are annotated as numbers, text or paths."""
    signature = inspect.signature(function)
    title = title or function.__qualname__.removesuffix(".__init__")
    names = [
        name
        for name, item in signature.parameters.items()
        if name not in ("self", "cls") and item.kind != item.POSITIONAL_ONLY
    ]

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            unknown = next((name for name in keywords if name not in names), "")
            fix = suggestion(unknown, names) or f"It takes {', '.join(names)}."
            raise ArgumentError(f"{title}(): {error}. {fix}") from None
        for name, value in bound.arguments.items() if check_types else ():
            bound.arguments[name] = _typed(f"{title}(): {name}", value, signature.parameters[name].annotation)
        return function(*bound.args, **bound.kwargs)

    return cast(Function, call)


def _typed(name: str, value: Any, annotation: Any) -> Any:
    allowed = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
    if not all(kind in _KINDS for kind in allowed):
        return value
    if int in allowed and isinstance(value, numbers.Real) and float(value).is_integer():
        return int(float(value)) if isinstance(value, float) else int(cast(int, value))
    words, classes = zip(*(_KINDS[kind] for kind in allowed))
    if not isinstance(value, classes):
        raise wrong_type(name, value, " or ".join(words))
    return value
