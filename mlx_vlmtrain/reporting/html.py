"""HTML for notebooks and the report: escaped, self-contained, and free of scripts."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..system.console import counted
from .thumbnails import thumbnail

MOST_CHARACTERS = 800  # of one piece of a user's text


def fragment(template: str, macro: str, *arguments: Any) -> str:
    """The output of one macro."""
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
