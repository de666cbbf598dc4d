"""Tells pictures, documents and videos apart, by a name or by the first bytes."""

import os
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ..media.image_sources import VIDEO_SUFFIXES, Video

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif", ".jp2", ".ppm", ".pgm", ".pbm"),
)
SUFFIXES = {"picture": IMAGE_SUFFIXES, "document": (".pdf",), "video": VIDEO_SUFFIXES}  # by kind

_PAGES = re.compile(r"#page=[0-9]+(-[0-9]+)?\Z", re.IGNORECASE)
# HEIC and AVIF pictures start as an MP4 does, with brands of their own.
_VIDEO_START = re.compile(
    rb"....ftyp(iso|mp4|avc1|qt|M4V|3g|dash|MSNV|XAVC)|\x1aE\xdf\xa3|RIFF....AVI |OggS|\0\0\x01\xba|0&\xb2u", re.DOTALL
)


def split_pages(name: str) -> tuple[str, str]:
    """Splits `a.pdf#page=2` into `a.pdf` and `#page=2`."""
    pages = _PAGES.search(name)
    return (name[: pages.start()], pages[0]) if pages else (name, "")


def kind_named(name: str | os.PathLike[str]) -> str | None:
    """Returns the kind of file that a path or an address names: "picture", "document", "video" or None."""
    text = str(name).strip().lower()
    if text.startswith("data:"):
        starts = {"picture": "data:image/", "document": "data:application/pdf", "video": "data:video/"}
        return next((kind for kind, start in starts.items() if text.startswith(start)), None)
    names = (split_pages(text)[0], split_pages(text)[0].partition("?")[0])
    return next((kind for own in names for kind, suffixes in SUFFIXES.items() if own.endswith(suffixes)), None)


def is_image(cell: Any) -> bool:
    """Returns whether a cell holds or names a picture. Any bytes count."""
    cell = first_item(cell)
    if isinstance(cell, str | os.PathLike):
        text = split_pages(str(cell).strip().lower())[0]
        return text.startswith("data:image/") or text.partition("?")[0].endswith(IMAGE_SUFFIXES)
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"})


def is_video(cell: Any) -> bool:
    cell = _content(first_item(cell))
    if isinstance(cell, bytes):
        return _VIDEO_START.match(cell) is not None
    return kind_named(cell) == "video" if isinstance(cell, str | os.PathLike) else isinstance(cell, Video)


def is_frame(item: Any) -> bool:
    """Returns whether an item of a video's list is one frame. A GIF there is a clip of its own."""
    content = _content(item)
    if isinstance(content, bytes):
        return not is_video(content) and not content.startswith(b"GIF8")
    if isinstance(content, str | os.PathLike):
        return is_image(content) and not re.search(r"\Adata:image/gif|\.gif(\?|\Z)", str(content), re.IGNORECASE)
    return isinstance(content, Image.Image)


def first_item(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and cell else cell


def _content(cell: Any) -> Any:
    return (cell.get("bytes") or cell.get("path") or cell.get("url")) if isinstance(cell, Mapping) else cell
