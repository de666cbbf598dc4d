"""Reads Pascal VOC, which has an XML file of boxes for each picture, and lists of the pictures in each split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ...data.boxes import Annotation
from ...errors import RowError
from .. import objects
from ..listing import composed
from ..source import Reading
from .data_file import DataFile, SidecarFormat, SidecarReader, Sidecars

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MASK_FOLDERS = ("segmentationclass", "segmentationobject")
_KNOWN_TAGS = ("name", "bndbox", "polygon", "pose", "truncated", "difficult", "occluded")


def _reader(sidecars: Sidecars) -> SidecarReader:
    return SidecarReader("Pascal VOC boxes", lambda text: [{"objects": _annotation(text, sidecars.reading)}])


def _annotation(text: str, reading: Reading) -> Annotation:
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise RowError("broken XML", f"the XML is broken ({error})", "correct it, or export it again") from None
    if root.tag != "annotation":
        cause = f"the XML starts with <{root.tag[:40]}>, and Pascal VOC's with <annotation>"
        raise RowError("broken XML", cause, "export the labels as Pascal VOC")
    objects.require_format("xyxy", "Pascal VOC's boxes", reading)
    found = root.findall("object")
    for tag in {child.tag for item in found for child in item}.difference(_KNOWN_TAGS):
        reading.unused_inputs.add("key", tag, "Pascal VOC")
    boxes = [_corners(item, reading) for item in found]
    size = objects.declared_size(root.findtext("size/width"), root.findtext("size/height"))
    return objects.annotation(boxes, [item.findtext("name") for item in found], [], "xyxy", reading, size)


def _corners(item: ElementTree.Element, reading: Reading) -> list[Any]:
    """Returns an object's box, or that around its polygon. RectLabel writes x1, y1 and so on, and LabelMe x and y."""
    if item.find("bndbox") is not None or item.find("polygon") is None:
        return [item.findtext(f"bndbox/{corner}") for corner in _CORNERS]
    reading.unused_inputs.remark("Polygons are trained as the boxes around them.")
    xs, ys = ([own.text for own in item.iterfind("polygon//*") if own.tag[0] == axis] for axis in "xy")
    return objects.enclosing(list(zip(xs, ys)))


def _without_masks(files: Sequence[Path]) -> list[Path]:
    """Leaves out the segmentation masks, each of which has the stem of its picture."""
    if not any(path.suffix.lower() == ".xml" for path in files):
        return list(files)
    return [path for path in files if path.parent.name.lower() not in _MASK_FOLDERS]


def _listed_splits(files: Sequence[Path], reading: Reading) -> dict[str, set[str]]:
    """Returns the stems in each list of ImageSets/Main. `trainval` counts only where `train` is missing."""
    lists = {path.stem.lower(): path for path in files if "/imagesets/main/" in f"/{path.as_posix().lower()}"}
    if "train" not in lists and "trainval" in lists:
        lists["train"] = lists["trainval"]
    splits = {}
    for name in lists.keys() & {"train", "val", "valid", "validation", "test"}:
        lines = DataFile(lists[name], lists[name].name, reading).whole_text().splitlines()
        splits[name] = {composed(line.strip()) for line in lines if line.strip()}
    held_out = {stem for name, stems in splits.items() if name != "train" for stem in stems}
    if splits.get("train") and lists["train"].stem.lower() == "trainval":
        splits["train"] -= held_out
    reading.files += lists.values()
    return {name: stems for name, stems in sorted(splits.items()) if stems}


FORMAT = SidecarFormat(".xml", _reader, listed_splits=_listed_splits, without_masks=_without_masks)
