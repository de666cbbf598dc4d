"""Writes and reads the `original` cell, which holds a row as it was written, so that any copy shows what was edited.

It is encoded, since a spreadsheet must not respell it, and Replace All must not correct it along with the answer.
"""

import base64
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.conversation import BadRow, Conversation, Resize, Turn
from ..media.image_sources import FileImage, FrameList, ImageSource, RemoteImage, VideoFile
from ..system import limits
from ..system.files import require_version
from ..system.journal import digest_of
from .cells import guarded, paths_cell

FORMAT_VERSION = 2  # files of version 1 have no such cell
MARK = "vlmtrain"
_SIZE_KEYS = ("resized_width", "resized_height", "min_pixels", "max_pixels")  # a Resize, as a message part spells it
_ENCODED = re.compile(rf"{MARK}(\d{{1,6}}):(.*)", re.DOTALL)

Original = dict[str, Any]


def encoded(original: Original) -> str:
    return (
        f"{MARK}{FORMAT_VERSION}:{base64.b64encode(zlib.compress(json.dumps(original, default=str).encode())).decode()}"
    )


def is_encoded(cell: Any) -> bool:
    return isinstance(cell, str) and _ENCODED.match(cell.strip()) is not None


def decoded(cell: Any, file: str) -> Original | None:
    """Returns the original in a cell, or None if the cell is blank or damaged."""
    found = _ENCODED.match(cell.strip()) if isinstance(cell, str) else None
    if found:
        require_version(int(found[1]), FORMAT_VERSION, Path(file))
        with suppress(ValueError, zlib.error):
            stream = zlib.decompressobj()
            original = json.loads(stream.decompress(base64.b64decode(found[2]), limits.MAX_ROW_CHARS))
            return original if stream.eof and isinstance(original, dict) else None
    return None


def journal_key(cells: Mapping[str, Any]) -> str:
    """Returns the key under which a file's journal keeps a row's original too, in case the column is deleted."""
    images = cells.get("images")
    asked = [paths_cell(images) if isinstance(images, list) else str(images), guarded(str(cells.get("question")))]
    return f"original {digest_of(ascii(asked).encode())}"


def keys_of(rows: Sequence[Conversation | BadRow]) -> list[str]:
    """Returns a key for each row from what it asks, so that rows may be added before it and its answer corrected."""
    seen, keys = Counter[str](), []
    for row in rows:
        asked: Any = str(row.where)
        if isinstance(row, Conversation):
            images = [
                image.name if isinstance(image.files[0], FileImage | RemoteImage) else image.stamp()
                for image in row.images
            ]
            asked = [images, [turn.text for turn in row.turns[:-1]]]
        key = digest_of(ascii(asked).encode())
        keys.append(f"{key}-{seen[key]}")
        seen[key] += 1
    return keys


def original_of(key: str, row: Conversation | BadRow, cells: Mapping[str, Any]) -> Original:
    """Returns a row's original: the cells that may be trained, and what the other cells cannot say of the question."""
    names = ("where", "id", "answer", "given", "rejected", "boxes", "truncated")
    original = {"key": key, **{name: cells[name] for name in names if name in cells}}
    if isinstance(row, BadRow):
        return original
    files = [file.path for image in row.images for file in image.files if isinstance(file, FileImage)]
    original["names"] = [os.path.basename(image.name) for image in row.images]
    original["sizes"] = sorted({os.path.getsize(path) for path in files if os.path.isfile(path)})
    turns = row.turns[bool(system_of(row)) : -1]
    messages = [_message(turn) for turn in turns]
    plain = [*[{"type": "image"}] * len(row.images), {"type": "text", "text": turns[-1].text}]
    return original if messages == [{"role": "user", "content": plain}] else original | {"messages": messages}


def system_of(row: Conversation) -> str:
    first = row.turns[0]
    return first.text if first.role == "system" and not first.images else ""


def _message(turn: Turn) -> dict[str, Any]:
    sized = iter(turn.sized_images)
    content = [{"type": "text", "text": part} if isinstance(part, str) else _part(*next(sized)) for part in turn.parts]
    return {"role": turn.role, "content": content} | ({"weight": 0} if turn.role == "assistant" else {})


def _part(image: ImageSource, size: Resize | None) -> dict[str, Any]:
    """Returns an image as a message's part. The file's name is left to the `images` cell, where it can be corrected."""
    part: dict[str, Any] = dict(zip(_SIZE_KEYS, size or ()))
    if isinstance(image, FrameList):
        part |= {"video": [frame.name for frame in image.frames], "fps": image.fps}
    elif isinstance(image, VideoFile):
        part |= {"fps": image.fps, "video_start": image.start or None, "video_end": image.end}
    kind = "video" if isinstance(image, FrameList | VideoFile) else "image"
    return {"type": kind, **{key: value for key, value in part.items() if value is not None}}
