"""This module prints progress and notices. They go to stderr, so that stdout holds results alone."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from tqdm.auto import tqdm

from ..spelling import respelled


class _Stderr:
    """Wraps sys.stderr so that writing never fails: a reader that has left (`| head`) must not end a run."""

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            discard(sys.stderr)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_STDERR: Any = _Stderr()
_is_muted = ContextVar("is_muted", default=False)


def discard(stream: TextIO) -> None:
    """Redirects a broken stream to /dev/null, so that no later write to it fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    tqdm.write(message, file=_STDERR)


def warn(message: str) -> None:
    if not _is_muted.get():
        say(f"Warning: {respelled(message)}")


@contextmanager
def without_warnings() -> Iterator[None]:
    """Mutes warnings, for work that repeats what has already given them."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """Returns a tqdm bar, or a widget in a notebook. It redraws seldom when it goes to a log file."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, file=_STDERR, dynamic_ncols=True, mininterval=0.1 if interactive else 5, **options)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
