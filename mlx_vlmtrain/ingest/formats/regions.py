"""Rewrites rows with a cell that lists a picture's regions, as Create ML, RectLabel, LabelImg and PPOCRLabel write."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...data.boxes import Annotation
from ...errors import RowError
from .. import objects
from ..columns import plain
from ..media_finder import Uploaded
from ..source import Reading, Record, Table
from ..values import as_list, native
from .data_file import RowFormat

_KEYS = {"Create ML": {"label", "coordinates"}, "PPOCRLabel": {"transcription", "points"}}
_PICTURE_COLUMNS = ("image", "imagefilename", "imagefile", "path")
_BOXES = "objects"


def _fits(row: Mapping[str, Any], reading: Reading) -> bool:
    return _found_in(row) is not None and not reading.options.named_column("answer")


def _rewrite(found: Iterable[Record], table: Table, reading: Reading) -> Iterator[Record]:
    lines = list(found)
    column, tool = next(filter(None, (_found_in(row) for _, row in lines if isinstance(row, Mapping))))
    reading.note(f"{tool}'s boxes")
    table.roles |= {"boxes": _BOXES, "labels": None}
    for where, row in lines:
        if isinstance(row, Mapping):
            try:
                row = _without(row, column) | {_BOXES: _annotation(row.get(column), tool, reading)}
            except RowError as error:
                row = error
        yield where, row


def _found_in(row: Mapping[str, Any]) -> tuple[str, str] | None:
    """Returns the column of regions, and the tool that writes such. An answer to a question is meant as text."""
    if any(plain(name) in ("question", "prompt", "answer", "messages") for name in row):
        return None
    for name, cell in row.items():
        if isinstance(native(cell), list) or (isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell)):
            with suppress(RowError):
                first = next(iter(as_list(cell, name)), None)
                for tool, keys in _KEYS.items():
                    if isinstance(first, Mapping) and first.keys() >= keys:
                        return name, tool
    return None


def _without(row: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Returns the row's other cells. Its path is marked, since these tools write it from another folder or machine."""
    cells = {name: cell for name, cell in row.items() if name not in (column, "verified")}
    picture = next((name for name in cells if plain(name) in _PICTURE_COLUMNS and isinstance(cells[name], str)), None)
    return {"image": Uploaded(cells.pop(picture))} | cells if picture else cells


def _annotation(cell: Any, tool: str, reading: Reading) -> Annotation:
    if cell is None or cell == "":
        raise RowError("no answer", "the row lists no regions", "write [] for a picture with none, or remove the row")
    regions = [item if isinstance(item, Mapping) else {} for item in objects.items(cell, "the list of regions")]
    if tool == "Create ML":
        objects.require_format("cxcywh", "Create ML's boxes", reading)
        places = [item.get("coordinates") for item in regions]
        boxes = [
            list(map(own.get, ("x", "y", "width", "height"))) if isinstance(own, Mapping) else own for own in places
        ]
        return objects.annotation(boxes, [item.get("label") for item in regions], [], "cxcywh", reading)
    objects.require_format("xyxy", "PPOCRLabel's boxes", reading)
    corners = [objects.enclosing(objects.items(item.get("points"), "a region's points")) for item in regions]
    labels = [item.get("transcription") for item in regions]
    return objects.annotation(corners, labels, [label == "###" for label in labels], "xyxy", reading)  # unreadable


FORMAT = RowFormat(_fits, _rewrite, is_nested=True)
