"""Joins a table's lines, one for each box, into a row a picture. Alone, each would teach that it has one object."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...data.boxes import Annotation
from ...data.conversation import Place
from ...errors import RowError
from .. import objects
from ..columns import Columns, plain
from ..kinds import is_image
from ..media_finder import names_pictures
from ..source import Purpose, Reading, Record, Table, Used
from ..splits import SPLIT_COLUMNS
from ..values import is_blank, native
from .data_file import RowFormat

# The columns' names, without `_` or a prefix such as `bbox`, and the order that they settle.
_ORDERS = {
    "x1 y1 x2 y2 x3 y3 x4 y4": "xyxy",  # read as the box around these corners
    "xmin ymin xmax ymax": "xyxy",
    "minx miny maxx maxy": "xyxy",
    "x0 y0 x1 y1": "xyxy",
    "x1 y1 x2 y2": "xyxy",
    "left top right bottom": "xyxy",
    "xtl ytl xbr ybr": "xyxy",
    "xmin ymin w h": "xywh",
    "left top w h": "xywh",
    "xcenter ycenter w h": "cxcywh",
    "centerx centery w h": "cxcywh",
    "cx cy w h": "cxcywh",
    "xc yc w h": "cxcywh",
    "x y w h": None,  # a corner in some tools, and the centre in others
    "x y": "xyxy",
}
_OTHER_LABELS = ("labelname", "classname", "object", "tag", "name", "class_id", "category_id", "label_id")
_DECIMAL_COMMA = re.compile(r"\s*(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*")  # 1,024 could be either
_BOXES = "objects"

Line = Mapping[str, Any]


@dataclass(frozen=True)
class _BoxColumns:
    """This says which columns of such a table hold what."""

    image: str
    numbers: list[str]  # the coordinates' columns, or one column that holds them all
    order: str | None
    label: str | None
    shared: list[str]  # lines belong to one row if they agree in these columns
    size: list[str]


def _fits(row: Line, reading: Reading) -> bool:
    return _box_columns(row, reading) is not None


def _rewrite(found: Iterable[Record], table: Table, reading: Reading) -> Iterator[Record]:
    lines = list(found)
    columns = next(filter(None, (_box_columns(row, reading) for _, row in lines if isinstance(row, Mapping))))
    groups: dict[Any, list[Record]] = {}
    for position, (where, row) in enumerate(lines):
        is_box = isinstance(row, Mapping) and (len(columns.numbers) > 1 or _is_one_box(row.get(columns.numbers[0])))
        names_it = is_box and isinstance(row.get(columns.image), str | int)
        key = tuple(str(row.get(name)).strip() for name in columns.shared) if names_it else position
        groups.setdefault(key, []).append((where, row))
    if len(columns.numbers) == 1:
        yield from (record for group in groups.values() for record in _with_listed_boxes(group, columns, reading))
        return
    form = _form(columns, [(where, row) for where, row in lines if isinstance(row, Mapping)], reading)
    reading.note(f"a box a line, as {form} in {', '.join(columns.numbers)}")
    table.roles |= {"boxes": _BOXES, "labels": None}
    for group in groups.values():
        yield _joined(group, columns, form, reading) if isinstance(group[0][1], Mapping) else group[0]


def _box_columns(row: Line, reading: Reading) -> _BoxColumns | None:
    options = reading.options
    names = [name for name in row if isinstance(name, str) and not reading.unused_inputs.is_ignored(name)]
    columns = Columns(names, options.columns, options.trained_columns)
    images = columns.take_all("image") or [name for name in names if names_pictures(name) or is_image(row[name])]
    images = images or columns.called("path", "file", "id")
    answers = set(columns.candidates("answer")) - set(columns.candidates("labels"))
    has_text = answers or "answer" in columns.chosen or columns.candidates("messages") or columns.candidates("chosen")
    if len(images) != 1 or (has_text and "boxes" not in columns.chosen):
        return None
    boxes = columns.candidates("boxes")
    numbers, order = (boxes, None) if boxes else _coordinates(names)
    if boxes and (len(boxes) > 1 or options.purpose is Purpose.COLLATE or not _is_one_box(row.get(boxes[0]))):
        return None
    labels = columns.candidates("labels") or columns.called(*_OTHER_LABELS)
    # Beside a class, `x` and `y` may be anything, such as a place on a map.
    if not numbers or (len(numbers) == 2 and columns.candidates("answer") and not options.box_format):
        return None
    shared = [*images, *columns.candidates("question"), *columns.called(*SPLIT_COLUMNS)]
    sides = (columns.called(side, f"image_{side}", f"img_{side}") for side in ("width", "height"))
    size = [name for found in sides for name in found if name not in numbers]
    return _BoxColumns(images[0], numbers, order, next(iter(labels), None), shared, size)


def _coordinates(names: list[str]) -> tuple[list[str], str | None]:
    short = {}
    for name in sorted(names, key=lambda name: plain(name) not in ("width", "height")):  # `w` beats these
        bare = re.sub(r"^(bbox|box|rect)|_", "", plain(name)).replace("centre", "center")
        short[{"width": "w", "height": "h"}.get(bare, bare)] = name
    spelling = next((spelling for spelling in _ORDERS if short.keys() >= set(spelling.split())), None)
    return ([short[name] for name in spelling.split()], _ORDERS[spelling]) if spelling else ([], None)


def _is_one_box(cell: Any) -> bool:
    try:
        items = objects.items(cell, "the box") if isinstance(native(cell), str | list) else []
    except RowError:
        return False
    return len(items) in (2, 4) and all(isinstance(item, int | float) for item in items)


def _numbers(row: Line, columns: _BoxColumns) -> list[Any]:
    cells = [native(row.get(name)) for name in columns.numbers]
    return [
        cell.replace(",", ".") if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells
    ]


def _form(columns: _BoxColumns, lines: list[Record], reading: Reading) -> str:
    """Returns the table's box format, from the columns' names and the size of the numbers, or from --box-format."""
    given = reading.use(Used.BOX_FORMAT)
    if given and (columns.order is None or len(columns.numbers) == 2 or given.partition("-")[0] == columns.order):
        return given
    if columns.order is None:
        raise objects.unknown_format(_numbers(lines[0][1], columns), lines[0][0])
    values = (objects.number(cell) or 0 for _, row in lines for cell in _numbers(row, columns))
    own = columns.order + ("-normalized" if max(values) < 1.5 else "")
    objects.require_format(own, f"boxes in {', '.join(columns.numbers)}", reading)
    return own


def _joined(group: list[Record], columns: _BoxColumns, form: str, reading: Reading) -> Record:
    """Returns one picture's row. A faulty line costs the picture, since without it the answer would lack an object."""
    found = Annotation(())
    for where, row in group:
        numbers, label = _numbers(row, columns), row.get(columns.label) if columns.label else objects.UNNAMED
        if all(map(is_blank, numbers)):  # how a picture with no objects is listed
            continue
        try:
            if len(numbers) == 8:
                reading.unused_inputs.remark("Shapes with four corners are trained as the upright boxes around them.")
                numbers = objects.enclosing(list(zip(numbers[::2], numbers[1::2])))
            line = objects.annotation([numbers], [native(label)], [_is_crowd(row)], form, reading)
        except RowError as error:
            return where, error
        found = replace(line, boxes=found.boxes + line.boxes, crowds=found.crowds + line.crowds)
    where, first = group[0]
    size = objects.declared_size(*(first[name] for name in columns.size)) if len(columns.size) == 2 else None
    return where, _rest(group, (*columns.numbers, columns.label)) | {_BOXES: replace(found, size=size)}


def _is_crowd(row: Line) -> Any:
    return next((cell for name, cell in row.items() if plain(name) in ("iscrowd", "is_crowd", "isgroupof")), 0)


def _with_listed_boxes(group: list[Record], columns: _BoxColumns, reading: Reading) -> list[tuple[Place, Any]]:
    """Joins lines whose box is one cell into lists of boxes and labels, which the layout reads."""
    (column,), (where, first) = columns.numbers, group[0]
    if not isinstance(first, Mapping) or not _is_one_box(first.get(column)):
        return group
    is_repeat = all(str(row.get(column)) == str(first[column]) for _, row in group)
    if is_repeat and columns.label:
        return group
    reading.note("a box a line")
    cells: dict[str, Any] = {column: [objects.items(row[column], "the box") for _, row in group]}
    labels = [objects.label_list(row.get(columns.label)) if columns.label else [objects.UNNAMED] for _, row in group]
    cells[columns.label or "labels"] = [label for own in labels for label in own]
    return [(where, _rest(group, ()) | cells)]


def _rest(group: list[Record], taken: tuple[str | None, ...]) -> dict[str, Any]:
    return {name: cell for name, cell in group[0][1].items() if name not in taken}


FORMAT = RowFormat(_fits, _rewrite)
