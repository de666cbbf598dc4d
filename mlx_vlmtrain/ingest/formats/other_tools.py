"""Refuses labels in formats that are not read, by the tool's name. They would otherwise be trained as text."""

import re
from collections.abc import Sequence

from ...errors import InputError
from .data_file import FileFormat

EXPORT_ADVICE = "export the labels as COCO, Pascal VOC, YOLO or Create ML, or as a CSV file of pictures and answers"
# Keys that only one tool's files have.
_TOOLS = {
    "the VGG Image Annotator (VIA)": r'"(_via_settings|shape_attributes|file_attributes)"\s*:|region_shape_attributes',
    "VoTT": r'"asset"\s*:\s*\{[^{}]*"(path|format)"|"securityToken"\s*:',
    "Supervisely": r'"classTitle"\s*:|"classes"\s*:\s*\[\s*\{\s*"title"[^{}]*"shape"',
    "Labelbox": r'"data_row"\s*:\s*\{|"Labeled Data"',
    "V7 Darwin": r"darwin[-_]json",
    "Datumaro": r'"categories"\s*:\s*\{\s*"label"\s*:\s*\{\s*"labels"',
    "FiftyOne": r'"_cls"\s*:\s*"(Classification|Detection)|"classes"\s*:\s*\[[^\]]*\]\s*,\s*"labels"\s*:\s*\{',
    "Roboflow for PaliGemma or Florence-2": r'"suffix"\s*:\s*"[^"]*<loc_?\d+>',
    "Prodigy": r'"_task_hash"\s*:',
    "Cloud Annotations": r'"type"\s*:\s*"(localization|classification)"\s*,\s*"labels"\s*:.*"annotations"\s*:\s*\{',
}
_NUMBER = r"-?\d+(?:\.\d+)?"
_KEY = r"""["']({})["']\s*:\s*"""
_LISTED_PLACES = re.compile(
    _KEY.format("bbox(es)?|box(es)?|bounding_?box|points|polygon|quad|vertices|segmentation")
    + r"""[\[{]([\s\[{]|["']\w+["']\s*:)*-?\d|"""
    + _KEY.format(r"\w+(?<!_2d)")  # the keys that end so are the models' own way to write boxes
    + rf"\[\s*{_NUMBER}(\s*,\s*{_NUMBER}){{3}}\s*\]",
    re.IGNORECASE,
)
_ACROSS, _DOWN = (
    re.compile(_KEY.format(f"{axis}|{axis}_?min|{axis}tl|{axis}[01]|{side}") + r"-?\d", re.IGNORECASE)
    for axis, side in (("x", "left"), ("y", "top"))
)
_PIXEL = r"-?(?:0|[1-9]\d{0,3})(?:\.\d+)?"
# Four groups of four digits are a card's number.
_BOX_LINE = re.compile(rf"(?<![\d.])(?!(\d{{4}} ){{3}}){_PIXEL}(?:(?:, ?| ){_PIXEL}){{3}}(?!\d)")


def refuse_other_tool(text: str, name: object) -> None:
    """Raises if `text`, the start of a file, has keys that only such a tool writes."""
    for tool, keys in _TOOLS.items():
        if re.search(keys, text, re.DOTALL):
            raise InputError(f"{name} is an export of {tool}, whose format is not read. Fix: {EXPORT_ADVICE}.")


def look_like_boxes(answers: Sequence[str]) -> bool:
    """Says whether most are JSON with places in it, or have four numbers on each line as DOTA, ICDAR and KITTI do."""

    def is_boxes(text: str) -> bool:
        if text.startswith(("[", "{")):
            return bool(_LISTED_PLACES.search(text) or (_ACROSS.search(text) and _DOWN.search(text)))
        return all(_BOX_LINE.search(line) for line in text.splitlines() if line.strip())

    texts = [text for answer in answers if (text := answer.strip()[:10_000].strip()) not in ("", "[]")]
    return 2 * sum(map(is_boxes, texts)) > len(texts)


FORMAT = FileFormat(lambda file: refuse_other_tool(file.opening(1 << 14), file.home / file.path.name))
