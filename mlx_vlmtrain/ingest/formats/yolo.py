"""Reads YOLO's and darknet's text file for each picture, with a class and fractions of the picture on each line."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...data.boxes import Annotation
from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system.console import counted
from .. import objects
from ..listing import composed, files_under, is_picture
from ..source import Reading, Record, Table
from ..splits import Splits
from .data_file import DataFile, SidecarFormat, SidecarReader, Sidecars, sample_texts

_LINE = re.compile(r"\s*\d+(\.0*)?(\s+-?[01](\.\d+)?(e-\d+)?|\s+-?\d(\.\d+)?e-\d+){4}(\s.*)?")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


@dataclass(frozen=True)
class _Classes:
    names: Mapping[int, str] | None  # None where the user trains on their numbers
    has_keypoints: bool = False


def _reader(sidecars: Sidecars) -> SidecarReader | None:
    reading = sidecars.reading
    if sidecars.role == "answer" or (sidecars.role is None and not _are_labels(sidecars)):
        return None
    classes = _classes_among(sidecars.files, reading)
    _note_backgrounds(sidecars.unlabelled, reading)
    return SidecarReader(
        "YOLO boxes", lambda text: [{"objects": _annotation(text, classes, reading)}], is_optional=True
    )


def _are_labels(sidecars: Sidecars) -> bool:
    """Returns whether most lines are YOLO's. If this split's files are all empty, those of the others decide."""
    texts = sidecars.sample if any(sidecars.sample) else sample_texts(sidecars.paths, sidecars.reading)
    lines = [line for text in texts for line in text.splitlines() if line.strip()]
    return sum("." in line and _LINE.fullmatch(line) is not None for line in lines) > len(lines) / 2


def _is_config(path: Path) -> bool:
    """Returns whether the file is Ultralytics' data.yaml, or darknet's obj.data."""
    if path.suffix.lower() not in (".yaml", ".yml", ".data") or not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(1 << 20).replace(b"\0", b"")
    return (
        re.search(rb"(?:^|\W)names\W{0,3}[:=]", opening) is not None and re.search(rb"train|val", opening) is not None
    )


def _config_splits(config: Path, base: Path, search: Reading) -> Splits:
    settings = _settings(config, search)
    classes = _Classes(_names(settings.get("names"), config, search), "kpt_shape" in settings)
    given = {key: settings[key] for key in _SPLIT_KEYS if settings.get(key)}
    if "train" in given:  # Ultralytics demands a `val`, so people repeat `train` there
        given = {key: value for key, value in given.items() if key == "train" or value != given["train"]}
    root = str(settings.get("path") or "")
    return {key: partial(_split_tables, config, root, key, value, classes, base) for key, value in given.items()}


def _classes_among(files: Sequence[Path], reading: Reading) -> _Classes:
    """Finds the classes of labels that have no config. LabelImg writes a classes.txt into each folder it saves to."""
    for name in _NAME_FILES:
        lists = {path: _lines(path, reading) for path in files if path.name.lower() == name}
        if len({tuple(names) for names in lists.values()}) > 1:
            raise InputError(f"{' and '.join(map(str, list(lists)[:2]))} list other classes. Fix: make them agree.")
        if lists:
            return _Classes(dict(enumerate(next(iter(lists.values())))))
    cause = "The labels are YOLO's, and nothing names their classes, so the model would answer with numbers"
    reading.unused_inputs.stop(
        "class-names", cause, "add a classes.txt with a name on each line, or give their data.yaml"
    )
    return _Classes(None)


def _annotation(text: str, classes: _Classes, reading: Reading) -> Annotation:
    objects.require_format("cxcywh-normalized", "YOLO's boxes", reading)
    boxes, labels = [], []
    for number, line in enumerate(text.splitlines(), 1):
        words = [objects.number(word) for word in line.split()]
        values = [value for value in words if value is not None]
        if not words:
            continue
        if len(values) < max(len(words), 5) or values[0] % 1:
            raise objects.invalid(f"line {number} is {line[:60]!r}, not a class number and four fractions")
        index = int(values[0])
        if classes.names is not None and not classes.names.get(index):
            cause = f"line {number} has the class {index}, which is not among the {len(classes.names)} names"
            raise objects.invalid(cause, "correct it, or add its name; the first class is 0")
        labels.append(str(index) if classes.names is None else classes.names[index])
        boxes.append(_box(values[1:], classes, reading))
    return objects.annotation(boxes, labels, [], "cxcywh-normalized", reading)


def _note_backgrounds(count: int, reading: Reading) -> None:
    if count:
        pictures = counted(count, "picture")
        reading.unused_inputs.remark(
            f"No label file for {pictures}, which YOLO takes to mean that there are no objects."
        )


def _box(values: list[float], classes: _Classes, reading: Reading) -> list[float]:
    if classes.has_keypoints or len(values) == 5:
        reading.unused_inputs.add("key", "keypoints" if classes.has_keypoints else "confidence", "YOLO")
    if classes.has_keypoints or len(values) <= 5:
        return values[:4]
    if len(values) % 2:
        raise objects.invalid(f"a line has {len(values) + 1} numbers", "give the data.yaml that has their kpt_shape")
    reading.unused_inputs.remark("YOLO's polygons and turned boxes are trained as the upright boxes around them.")
    left, top, right, bottom = objects.enclosing(list(zip(values[::2], values[1::2])))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _settings(config: Path, reading: Reading) -> dict[str, Any]:
    text = DataFile(config, str(config), reading).whole_text()
    if config.suffix.lower() == ".data":
        return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in text.splitlines())}
    try:
        settings = yaml.load(text, yaml.BaseLoader)  # all text, so that a class named `no` or `007` stays so
    except yaml.YAMLError as error:
        raise InputError(f"{config} cannot be read as YAML ({error}). Fix: correct it.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{config} is not a YOLO dataset's file. Fix: give it `train`, `val` and `names`.")
    return {key: value for key, value in settings.items() if value not in ("null", "~")}


def _names(names: Any, config: Path, reading: Reading) -> dict[int, str]:
    if isinstance(names, str) and names:
        names = _lines(_locate(names, config, "", "names"), reading)
    if isinstance(names, dict) and all(key.isdecimal() for key in names):
        return {int(key): name for key, name in names.items()}
    if isinstance(names, list):
        return dict(enumerate(names))
    raise InputError(f"{config}: `names` is not a list of classes. Fix: write it as names: [cat, dog].")


def _lines(path: Path, reading: Reading) -> list[str]:
    return [composed(line.strip()) for line in DataFile(path, str(path), reading).whole_text().splitlines()]


def _find(text: str, home: Path, root: str) -> Path | None:
    """Finds a path that may be another machine's, by dropping its first folders until the rest exists under `home`."""
    parts = Path(root.replace("\\", "/"), text.strip().replace("\\", "/")).parts
    endings = (home.joinpath(*parts[start:]) for start in range(max(len(parts), 1)))
    return next((Path(os.path.normpath(path)) for path in endings if path.exists()), None)


def _locate(text: str, config: Path, root: str, key: str) -> Path:
    found = _find(text, config.parent, root)
    if found is None:
        raise InputError(f"{config}: `{key}` is {text!r}, which is not there. Fix: write it from that file's folder.")
    return found


def _split_tables(
    config: Path, root: str, key: str, given: Any, classes: _Classes, base: Path, reading: Reading
) -> list[Table]:
    pictures: list[Path] = []
    for text in given if isinstance(given, list) else [given]:
        path = _locate(str(text), config, root, key)
        if path.is_dir():
            pictures += filter(is_picture, files_under(path, lambda inner: not _is_ignored(inner, base, reading)))
        else:
            lines = filter(None, _lines(path, reading))
            pictures += [
                _find(line, path.parent, "") or _find(line, config.parent, root) or Path(line) for line in lines
            ]
    labels = {picture: _label_file(picture) for picture in pictures}
    if not any(labels.values()):
        raise InputError(f"{config}: `{key}` has no pictures with labels. Fix: put a `labels` folder beside `images`.")
    reading.note("YOLO, whose boxes are cxcywh-normalized")
    _note_backgrounds(sum(label is None for label in labels.values()), reading)
    return [Table(_records(labels, classes, base, reading))]


def _is_ignored(path: Path, base: Path, reading: Reading) -> bool:
    return reading.unused_inputs.is_ignored(os.path.relpath(path, base))


def _label_file(picture: Path) -> Path | None:
    """Returns a picture's label file, which is under `labels` in place of the last `images`, or else beside it."""
    folders = [picture.parent]
    for depth, name in enumerate(picture.parts[:-1]):
        if name.lower() in ("images", "jpegimages"):
            folders.insert(0, Path(*picture.parts[:depth], "labels", *picture.parts[depth + 1 : -1]))
    names = dict.fromkeys(
        f"{stem}{suffix}" for stem in (picture.stem, composed(picture.stem)) for suffix in (".txt", ".TXT")
    )
    return next((folder / name for folder in folders for name in names if (folder / name).is_file()), None)


def _records(labels: Mapping[Path, Path | None], classes: _Classes, base: Path, reading: Reading) -> Iterator[Record]:
    for picture, label in labels.items():
        name = os.path.relpath(label or picture, base)
        try:
            text = DataFile(label, name, reading).whole_text() if label else ""
            yield Place(name), {"image": picture.absolute(), "objects": _annotation(text, classes, reading)}
        except RowError as error:
            yield Place(name), error


FORMAT = SidecarFormat(".txt", _reader, is_config=_is_config, config_splits=_config_splits)
