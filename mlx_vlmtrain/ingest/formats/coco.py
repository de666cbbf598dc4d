"""Reads COCO annotation files, which are one JSON object of images, annotations and categories, as a row an image."""

import json
import os
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...data.boxes import Annotation
from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system import limits
from .. import objects
from ..source import Reading, Record, Used
from ..values import JsonParser, as_text, broken_json
from .data_file import DataFile, FileFormat, check_decoded

_LIST = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]')
_OPENING = 1 << 18  # characters
_USED_KEYS = ("id", "image_id", "category_id", "iscrowd", "area")
_KEY = re.compile(r'"(file_name|category_id|image_id)"\s*:|"categories"\s*:\s*\[\s*\{')


def _read(file: DataFile) -> Iterator[Record] | None:
    document = _document(file)
    images = document.get("images") if isinstance(document, dict) and "annotations" in document else None
    is_coco = isinstance(images, list) and all(isinstance(image, dict) for image in images[:1])
    return _records(document, file) if is_coco else None


def _document(file: DataFile) -> Any:
    """Parses a file whose opening looks like COCO's. A large one is exempt from the limits of a row."""
    start, path = file.opening(_OPENING).strip("\ufeff\x1a"), file.path
    if not (start.lstrip().startswith("{") and _LIST.search(start)):
        return None
    with suppress(RowError):  # unless the opening is the whole of a sound file
        check_decoded(start)
        return JsonParser().parse(start)
    if not _KEY.search(start) or _ends_within(start):
        return None
    if path.stat().st_size > limits.MAX_COCO_BYTES:
        raise InputError(f"{path} is over the limit of {limits.MAX_COCO_BYTES // limits.MB:,} MB. Fix: split it.")
    with file.text() as text:
        try:
            return json.load(text, object_hook=_without_masks)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":  # it holds rows after all, and the first is long
                return None
            raise InputError(f"{path}:{error.lineno}: {broken_json(error, error.colno)}") from None
        except (ValueError, RecursionError):
            return None  # the JSON format names the fault


def _ends_within(start: str) -> bool:
    """Returns whether the first value is whole, or is one broken line among others."""
    try:
        json.JSONDecoder().raw_decode(start.lstrip())
    except (ValueError, RecursionError):
        return re.match(r'\s*\{.*\n\{"', start) is not None and not start.partition("\n")[0].rstrip().endswith("[")
    return True


def _without_masks(item: dict[str, Any]) -> dict[str, Any]:
    if item.get("segmentation"):
        item["segmentation"] = True  # most of the file, and of the memory
    return item


def _records(document: dict[str, Any], file: DataFile) -> Iterator[Record]:
    name, reading = file.name, file.reading
    images, annotations, categories = (_section(document, key, name) for key in ("images", "annotations", "categories"))
    if not images:
        raise InputError(f"{name} is a COCO file with no images. Fix: export the annotations again.")
    keys = {key for item in annotations for key, value in item.items() if value}
    has_captions = "caption" in keys and ("bbox" not in keys or "answer" in reading.options.columns)
    if annotations and not has_captions and "bbox" not in keys:
        raise InputError(f"{name} is a COCO file with no boxes or captions. Fix: give the file that has either.")
    for key in sorted(keys - {*_USED_KEYS, "caption" if has_captions else "bbox"}):
        reading.unused_inputs.add("key", key, name)
    names: dict[str, Any] = {}
    for category in categories:
        key = str(category.get("id"))
        if names.setdefault(key, category.get("name")) != category.get("name"):
            raise InputError(f"{name}: two COCO categories have the id {key[:40]}. Fix: give each its own.")
    by_image: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for item in annotations:
        by_image[str(item.get("image_id"))].append(item)
    ids = Counter(str(image.get("id")) for image in images)
    folder = "" if reading.options.image_root else _image_folder(file.home / file.path.name, images)
    kind = "COCO captions, a row for each" if has_captions else "COCO, whose boxes are xywh in pixels"
    reading.note(kind + (f", with images in {folder}" if folder else ""))
    box_format = None if has_captions else reading.use(Used.BOX_FORMAT)
    if box_format not in (None, "xywh") and not reading.options.inherits_box_format:
        reading.unused_inputs.remark(f"--box-format has no effect on {name}: COCO's boxes are always xywh.")
    for number, image in enumerate(images, 1):
        key = str(image.get("id"))
        where = Place(name, row=number, image_id=key[:40])
        try:
            if ids[key] > 1 or "id" not in image:
                raise RowError("ambiguous image", "the image has no id of its own", "give each image a different id")
            own, picture = by_image.get(key, []), _picture(image, folder)
            if has_captions:
                yield from _captions(where, picture, own)
            else:
                yield where, {"image": picture, "objects": _boxes(image, own, names, reading)}
        except RowError as error:
            yield where, error
    cause = "annotations refer to this id, which is not among the images"
    orphan = RowError("missing image", cause, "add the image, or remove its annotations")
    yield from ((Place(name, row=len(images) + 1, image_id=key[:40]), orphan) for key in by_image if key not in ids)


def _section(document: dict[str, Any], key: str, name: str) -> list[dict[str, Any]]:
    section = document.get(key, [])
    if not isinstance(section, list) or not all(isinstance(item, dict) for item in section):
        raise InputError(f"{name}: COCO's {key!r} is not a list of objects. Fix: export the annotations again.")
    return section


def _picture(image: dict[str, Any], folder: str) -> str:
    file = image.get("file_name")
    if not isinstance(file, str) or not file:
        raise RowError("missing image", "the image has no file_name", "add it")
    return file if "://" in file else os.path.join(folder, file)


def _captions(where: Place, picture: str, own: list[dict[str, Any]]) -> Iterator[Record]:
    """Yields a row for each caption. In scoring, the picture's other captions are right too."""
    texts = [as_text(item.get("caption"), "a caption").strip() for item in own] or [""]
    for text in texts:
        others = [other for other in dict.fromkeys(texts) if text and other != text]
        yield where, {"image": picture, "caption": [text, *others]}


def _boxes(image: dict[str, Any], own: list[dict[str, Any]], names: dict[str, Any], reading: Reading) -> Annotation:
    for item in own:
        if str(item.get("category_id")) not in names:
            cause = f"the category_id {reprlib.repr(item.get('category_id'))} is not among the categories"
            raise objects.invalid(cause, "add it there, with a name")
    labels = [names[str(item.get("category_id"))] for item in own]
    boxes, crowds = ([item.get(key) for item in own] for key in ("bbox", "iscrowd"))
    size = objects.declared_size(image.get("width"), image.get("height"))
    return objects.annotation(boxes, labels, crowds, "xywh", reading, size)


def _image_folder(path: Path, images: list[dict[str, Any]]) -> str:
    """Returns the usual folder that holds the first images, such as ../val2017 for COCO's own annotations."""
    split = path.stem.rpartition("_")[2]
    files = [image["file_name"] for image in images[:20] if isinstance(image.get("file_name"), str)]
    for folder in ("", split, f"images/{split}", "images", "data", f"../{split}", f"../images/{split}", "../images"):
        if any(os.path.isfile(os.path.join(path.parent, folder, file)) for file in files):
            return folder
    return ""


FORMAT = FileFormat(_read, uniform=False)
