"""Reads CVAT for images 1.1, which is one XML file with each picture's shapes in pixels, or its tags."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ...data.boxes import Annotation
from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system import limits
from .. import objects
from ..source import Reading, Record
from .data_file import DataFile, FileFormat


def _is_export(path: Path) -> bool:
    """Tells CVAT's file from the XML files that belong to one picture each."""
    if path.suffix.lower() != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<annotations>" in file.read(512).replace(b"\0", b"")


def _read(file: DataFile) -> Iterator[Record] | None:
    """Takes any XML, so that none is read as a table."""
    opening = file.opening(512).lstrip()
    is_named = file.path.suffix.lower() == ".xml" and not opening.startswith(("{", "["))
    return _records(file) if is_named or opening.startswith(("<?xml", "<annotation", "<!DOCTYPE", "<html")) else None


def _records(file: DataFile) -> Iterator[Record]:
    root, reading = _parsed(file), file.reading
    images = root.findall("image")
    has_shapes = any(child.tag != "tag" for image in images for child in image)
    as_boxes = has_shapes and reading.options.named_column("answer") != "tag"
    reading.note("CVAT" + ("'s boxes" if as_boxes else "'s tags"))
    if has_shapes and root.find("image/tag") is not None:
        reading.unused_inputs.add("key", "tag" if as_boxes else "box", file.name)
    for number, image in enumerate(images, 1):
        row: Any = {"image": image.get("name")}
        row |= {"subset": image.get("subset")} if image.get("subset", "default") != "default" else {}
        try:
            if as_boxes:
                row["objects"] = _annotation(image, reading)
            else:
                row["tag" if has_shapes else "label"] = ", ".join(tag.get("label", "") for tag in image.findall("tag"))
        except RowError as error:
            row = error
        yield Place(file.name, row=number, image_id=image.get("id")), row


def _parsed(file: DataFile) -> Element:
    if file.path.stat().st_size > limits.MAX_SHEET_BYTES:
        raise InputError(
            f"{file.path} is over the limit of {limits.MAX_SHEET_BYTES // limits.MB} MB. Fix: export COCO."
        )
    try:
        root = ElementTree.parse(file.path).getroot()
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{file.path} is not sound XML ({error}). Fix: export it again, as COCO.") from None
    if root.tag == "annotation":
        raise InputError(f"{file.path} is Pascal VOC's file for one picture. Fix: give the folder that holds them all.")
    if root.tag != "annotations":
        raise InputError(
            f"{file.path} is XML that starts with <{root.tag.rpartition('}')[2][:40]}>, which is neither CVAT's nor "
            "Pascal VOC's. Fix: export the labels as COCO, or as a CSV file."
        )
    if root.find("track") is not None:
        raise InputError(f"{file.path} is CVAT's format for video. Fix: export it as CVAT for images, or as COCO.")
    return root


def _annotation(image: Element, reading: Reading) -> Annotation:
    objects.require_format("xyxy", "CVAT's boxes", reading)
    shapes = [shape for shape in image if shape.tag != "tag"]
    for attribute in image.iterfind("*/attribute"):
        reading.unused_inputs.add("key", attribute.get("name", "attribute"), "CVAT")
    boxes, labels = [_corners(shape, reading) for shape in shapes], [shape.get("label") for shape in shapes]
    size = objects.declared_size(image.get("width"), image.get("height"))
    return objects.annotation(boxes, labels, [], "xyxy", reading, size)


def _corners(shape: Element, reading: Reading) -> list[float]:
    if shape.tag not in ("box", "polygon", "polyline", "points"):
        raise objects.invalid(f"a shape is CVAT's {shape.tag}, which is not read", "export the task as COCO")
    angle = math.radians(objects.number(shape.get("rotation")) or 0)
    if shape.tag == "box":
        points = [[shape.get("xtl"), shape.get("ytl")], [shape.get("xbr"), shape.get("ybr")]]
    else:
        points = [[*point.split(",")] for point in shape.get("points", "").split(";")]
    corners = objects.enclosing(points)
    if angle or (shape.tag != "box" and len(points) > 1):
        reading.unused_inputs.remark("CVAT's polygons and turned boxes are trained as the upright boxes around them.")
    if not angle or len(corners) == 2:
        return corners
    left, top, right, bottom = corners  # which it turns about their centre
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), right - left, bottom - top
    across, down = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
    return [left - across, top - down, right + across, bottom + down]


FORMAT = FileFormat(_read, is_own_file=_is_export)
