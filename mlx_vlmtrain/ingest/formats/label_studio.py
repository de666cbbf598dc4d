"""Rewrites Label Studio's JSON, JSON-MIN and CSV exports. Its coordinates are percentages of the picture."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from ...data.boxes import Annotation
from ...errors import InputError, RowError
from .. import objects
from ..columns import NAMES, listed, plain
from ..media_finder import Uploaded
from ..source import Reading, Record, Table
from ..values import JsonParser, as_text, is_blank
from .data_file import RowFormat

_ON_ITS_SERVER = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/|local-files/?\?d=)(.+)|(?:s3|gs|azure-blob)://(.+)")
_NOT_ANSWERS = " ".join(rank for role in ("question", "system", "reasoning") for rank in NAMES[role]).split()
_BOXES = "objects"

Value = Mapping[str, Any]  # what one control gave for the picture, or for one region of it


@dataclass
class _Task:
    """This holds one annotation of one task."""

    cells: dict[str, Any]
    texts: dict[str, list[str]] = field(default_factory=dict)  # by control
    regions: dict[str, list[Value]] = field(default_factory=dict)


def _fits(row: Mapping[str, Any], reading: Reading) -> bool:
    is_flat = row.keys() >= {"annotation_id", "annotator"} or any(map(_is_regions, row.values()))
    return _is_full(row) or is_flat or _is_pre_annotated(row)


def _rewrite(found: Iterable[Record], table: Table, reading: Reading) -> Iterator[Record]:
    tasks = [(where, task) for where, row in found for task in _tasks(row, reading)]
    sound = [task for _, task in tasks if isinstance(task, _Task)]
    texts = list(dict.fromkeys(name for task in sound for name in task.texts))
    regions = list(dict.fromkeys(name for task in sound for name in task.regions))
    as_boxes = _choose(texts, regions, table, reading)
    reading.note("Label Studio" + (", whose boxes are percentages" if as_boxes else ""))
    for where, task in tasks:
        if not isinstance(task, _Task):
            yield where, task
            continue
        row = {name: _local(cell) for name, cell in task.cells.items()}
        row |= {name: "\n".join(task.texts.get(name, ())) for name in texts}
        try:
            yield where, row | ({_BOXES: _annotation(task, reading)} if as_boxes else {})
        except RowError as error:
            yield where, error


def _is_full(row: Mapping[str, Any]) -> bool:
    return isinstance(row.get("data"), Mapping) and isinstance(row.get("annotations", row.get("completions")), list)


def _is_pre_annotated(row: Mapping[str, Any]) -> bool:
    return isinstance(row.get("data"), Mapping) and isinstance(row.get("predictions"), list) and not _is_full(row)


def _is_regions(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], Mapping) and "original_width" in cell[0]


def _tasks(row: Any, reading: Reading) -> list[Any]:
    if not isinstance(row, Mapping):
        return [row]
    if _is_pre_annotated(row):
        raise InputError(
            "The data has Label Studio's pre-annotations that nobody has checked. Fix: import them there, correct and "
            "submit each task, and give the project's export."
        )
    unlabelled = RowError("no answer", "the task was skipped, or is not labelled yet", "label it, or remove it")
    try:
        if not _is_full(row):
            return [unlabelled if is_blank(row.get("annotation_id", 0)) else _flat_task(row)]
        done = [
            item for item in row.get("annotations") or row.get("completions") or () if not item.get("was_cancelled")
        ]
        done = [item for item in done if item.get("ground_truth")] or done
        return [_full_task(row["data"], item.get("result") or (), reading) for item in done] or [unlabelled]
    except RowError as error:
        return [error]
    except (AttributeError, KeyError, TypeError):
        return [RowError("not a row", "the task is not as Label Studio writes one", "export the project again")]


def _full_task(data: Mapping[str, Any], results: Iterable[Any], reading: Reading) -> _Task:
    task = _Task(dict(data))
    for result in results:
        kind, control = result["type"].lower(), result.get("from_name")
        if control is None:  # a relation between regions
            reading.unused_inputs.add("key", kind, "Label Studio")
            continue
        value = {**result, **result["value"]}
        if kind in ("textarea", "choices", "taxonomy", "rating", "number", "datetime"):
            task.texts.setdefault(control, []).append(_text(value))
        else:
            task.regions.setdefault(control, []).append(value)
    return task


def _flat_task(row: Mapping[str, Any]) -> _Task:
    """Reads a row of JSON-MIN or CSV. One choice or one text stays a plain cell, which the layouts find as usual."""
    task = _Task({})
    for name, cell in row.items():
        if isinstance(cell, str) and re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"', cell):  # a CSV holds JSON as text
            with suppress(RowError):
                parsed = JsonParser().parse(cell)
                cell = parsed if _is_regions(parsed) or _is_texts(parsed) else cell
        if _is_regions(cell):
            task.regions[name] = cell
        elif _is_texts(cell):
            items = cell if isinstance(cell, list) else [cell]
            task.texts[name] = [item if isinstance(item, str) else _text(item) for item in items]
        else:
            task.cells[name] = cell
    return task


def _is_texts(cell: Any) -> bool:
    items = cell if isinstance(cell, list) else [cell] if isinstance(cell, Mapping) else []
    plain_keys = ({"choices"}, {"text"}, {"taxonomy"}, {"rating"}, {"number"})
    return bool(items) and all(isinstance(i, str) or (isinstance(i, Mapping) and set(i) in plain_keys) for i in items)


def _text(value: Value) -> str:
    key = next(key for key in ("choices", "text", "taxonomy", "rating", "number", "datetime", "value") if key in value)
    items = value[key] if isinstance(value[key], list) else [value[key]]
    texts = (" > ".join(map(str, item)) if isinstance(item, list) else as_text(item, "a result") for item in items)
    return ("\n" if key == "text" else ", ").join(texts)


def _choose(texts: list[str], regions: list[str], table: Table, reading: Reading) -> bool:
    """Returns whether the answer is the boxes, and sets the table's roles to the control that is the answer."""
    options, is_ignored = reading.options, reading.unused_inputs.is_ignored
    named = {plain(options.named_column(role)) for role in NAMES}
    answers = [name for name in texts if plain(name) not in (*_NOT_ANSWERS, *named) and not is_ignored(name)]
    regions = [name for name in regions if not is_ignored(name)]
    if options.named_column("answer"):
        for name in regions:
            reading.unused_inputs.add("column", name, table.name)
        return False
    if len(answers) + bool(regions) > 1 and not (options.named_column("boxes") or options.named_column("labels")):
        boxes = f", or the boxes with --columns boxes={regions[0]}" if regions else ""
        raise InputError(
            f"{table.name} has several kinds of answer: {listed([*answers, *regions])}. "
            f"Fix: choose one, as in --columns answer={answers[0]}{boxes}."
        )
    if regions:
        objects.require_format("xywh in percent", "Label Studio's boxes", reading)
        table.roles |= {"boxes": _BOXES, "labels": options.named_column("labels")}
    elif answers:
        table.roles["answer"] = answers[0]
    return bool(regions)


def _annotation(task: _Task, reading: Reading) -> Annotation:
    """Returns the task's boxes. Each control that says something of a region lists it, so repeats are joined."""
    labels: dict[tuple[float, ...], list[str]] = {}
    values = [
        value for name, own in task.regions.items() if not reading.unused_inputs.is_ignored(name) for value in own
    ]
    for value in values:
        names = [name for key, own in value.items() if key.endswith("labels") for name in objects.label_list(own)]
        labels.setdefault(tuple(_corners(value, reading)), []).extend(names)
    names = [", ".join(map(str, dict.fromkeys(own))) or objects.UNNAMED for own in labels.values()]
    control = reading.options.named_column("labels")
    if control and control not in task.regions:  # such as each region's transcription
        names = task.texts.get(control) or objects.label_list(task.cells.get(control))
    size = objects.declared_size(values[0].get("original_width"), values[0].get("original_height")) if values else None
    return objects.annotation(list(map(list, labels)), names, [], "xyxy-100", reading, size)


def _corners(value: Value, reading: Reading) -> list[float]:
    if isinstance(value.get("points"), list):
        reading.unused_inputs.remark("Label Studio's polygons are trained as the boxes around them.")
        return objects.enclosing(value["points"])
    x, y, width, height = (objects.number(value.get(key)) for key in ("x", "y", "width", "height"))
    if x is None or y is None or "radiusX" in value:
        raise objects.invalid("a region is not a rectangle, a polygon or a point", "draw it as one of those")
    if width is None or height is None:
        return [x, y]
    angle = math.radians(objects.number(value.get("rotation")) or 0)
    if not angle:
        return [x, y, x + width, y + height]
    reading.unused_inputs.remark("Label Studio's turned rectangles are trained as the upright boxes around them.")
    across, down = objects.declared_size(value.get("original_width"), value.get("original_height")) or (1, 1)
    cos, sin = math.cos(angle), math.sin(angle)  # about the top left corner, in pixels
    offsets = [(right, below) for right in (0, width) for below in (0, height)]
    points = [(x + a * cos - b * sin * down / across, y + a * sin * across / down + b * cos) for a, b in offsets]
    return [min(max(percent, 0), 100) for percent in objects.enclosing(points)]


def _local(cell: Any) -> Any:
    path = _ON_ITS_SERVER.fullmatch(cell) if isinstance(cell, str) else None
    return Uploaded(unquote(path[1] or path[2])) if path else cell


FORMAT = RowFormat(_fits, _rewrite)
