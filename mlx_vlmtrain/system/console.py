"""Progress and notices. They go to stderr, so that stdout holds results alone."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar (a widget in a notebook) that redraws seldom when it goes to a log file."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, dynamic_ncols=True, mininterval=0.1 if interactive else 5, **options)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
