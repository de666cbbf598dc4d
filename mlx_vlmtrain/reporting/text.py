"""Results for a terminal, and as JSON lines."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config import StrPath
from ..system.files import check_output, replacing

_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str, kept: str = "") -> str:
    """A user's text, which must not move the cursor."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in kept else repr(match[0])[1:-1], text)


def one_line(text: str, most: int = 80) -> str:
    shown = printable(text)
    return shown if len(shown) <= most else f"{shown[: most - 3]}..."


def aligned(table: Sequence[Sequence[str]]) -> str:
    lines = [[one_line(cell) for cell in line] for line in table]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def save_lines(path: StrPath, inputs: Iterable[Path], lines: Iterable[Mapping[str, Any]]) -> None:
    path = Path(path).expanduser()
    check_output(path, inputs, "save_predictions")
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for line in lines:
            print(json.dumps(line, ensure_ascii=False), file=file)
