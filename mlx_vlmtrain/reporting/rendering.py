"""Renders results as HTML, as text for a terminal, and as JSON lines.

The HTML is escaped, self-contained and free of scripts.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..config import StrPath
from ..system.console import counted
from ..system.files import check_output, replacing
from .thumbnails import thumbnail

MOST_CHARACTERS = 800  # of one piece of a user's text
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")


def fragment(template: str, macro: str, *arguments: Any) -> str:
    """Returns the HTML that one macro of a template in templates/ gives."""
    html = str(getattr(_environment().get_template(template).module, macro)(*arguments))
    return html.encode(errors="backslashreplace").decode()  # file names can hold lone surrogates


def _clip(value: Any) -> str:
    text, half = str(value), MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(clip=_clip, counted=counted, thumbnail=thumbnail)
    return environment


def printable(text: str, kept: str = "") -> str:
    """Escapes the control characters in a user's text, except those in `kept`, so that it cannot move the cursor."""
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
