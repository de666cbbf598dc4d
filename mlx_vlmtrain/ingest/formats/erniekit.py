"""Rewrites ERNIEKit's rows, which PaddleOCR-VL is tuned on, as messages. A picture names the text that it precedes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from ...errors import RowError
from ..source import Reading, Record, Table
from ..values import as_list
from .data_file import RowFormat

_ROLES = {"mask": "user", "no_mask": "assistant"}
_MEDIA = {"image_info": "image", "video_info": "video"}


def _fits(row: Mapping[str, Any], reading: Reading) -> bool:
    return "text_info" in row and not isinstance(row["text_info"], str)


def _rewrite(found: Iterable[Record], table: Table, reading: Reading) -> Iterator[Record]:
    reading.note("ERNIEKit")
    for where, row in found:
        try:
            yield where, _as_messages(row) if isinstance(row, Mapping) and _fits(row, reading) else row
        except RowError as error:
            yield where, error
        except (KeyError, TypeError):
            fix = "give each text a `text` and a `tag` of mask or no_mask, and each picture an `image_url`"
            yield where, RowError("malformed message", "the row is not as ERNIEKit has one", fix)


def _as_messages(row: Mapping[str, Any]) -> dict[str, Any]:
    texts = as_list(row["text_info"], "`text_info`")
    contents: list[list[dict[str, Any]]] = [[] for _ in texts]
    for column, kind in _MEDIA.items():
        for item in as_list(row.get(column), f"`{column}`"):
            index = item["matched_text_index"]
            if index not in range(len(texts)):
                cause = f"the matched_text_index is {index!r}, and the row has {len(texts)} texts"
                raise RowError("placeholder mismatch", cause, "give the number of the text that follows, from 0")
            contents[index].append({"type": kind, kind: item["image_url"]})
    roles = [_ROLES[item["tag"]] for item in texts]
    for content, item in zip(contents, texts):
        content.append({"type": "text", "text": item["text"]})
    messages = [
        {"role": role, "content": [part for _, content in run for part in content]}
        for role, run in groupby(zip(roles, contents), key=lambda pair: pair[0])
    ]
    if row.get("is_system") and messages:  # the first exchange is then the system message, and no reply
        messages[:2] = [messages[0] | {"role": "system"}]
    others = {name: cell for name, cell in row.items() if name not in (*_MEDIA, "text_info", "is_system")}
    return others | {"messages": messages}


FORMAT = RowFormat(_fits, _rewrite, is_nested=True)
