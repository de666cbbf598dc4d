"""This module turns any value that names an image, a page or a video into a handle, without opening it."""

import base64
import io
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from PIL import Image, ImageFile

from ..errors import RowError
from . import pixels
from .documents import Pages
from .image_sources import (
    VIDEO_SUFFIXES,
    FileImage,
    FrameList,
    ImageSource,
    RemoteImage,
    StreamedFile,
    Video,
    VideoFile,
    spool,
)

_EMBEDDED, _PIL_IMAGE = "the embedded image", "the PIL image"
_FORMS = "give a path, a file://, data: or http(s) URL, bytes or a PIL image"
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]{1,20})://")
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|UklGR|R0lGOD|JVBERi0)[A-Za-z0-9+/=\s]{40,}")  # JPEG, PNG, WebP, GIF, PDF
_UNPRINTABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the gap stands for undecodable bytes of file names
_MAX_ADDRESS = 8192
_PAGES = re.compile(r"(.+)#page=([0-9]{1,9})(?:-([0-9]{1,9}))?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """Holds what `inspect_image` learned of a picture, a document or a video."""

    digest: str  # xxh3_128 of the encoded bytes
    width: int  # once it is upright
    height: int
    orientation: int = 1  # the EXIF turn that makes the stored picture upright
    pages: int = 1  # in a document; the other fields describe its first page
    is_animated: bool = False
    thumbprint: bytes = field(default=b"", compare=False, repr=False)  # the upright picture in a few RGB pixels
    is_drawn: bool = False  # a PDF's page, which can have any size
    frames: int = 0  # of a video
    fps: float = 0  # of a video file
    is_hdr: bool = False  # of a video file
    stored_size: tuple[int, int] | None = None  # if its pixels are not square, and so it is shown stretched
    each_page: "tuple[ImageInfo, ...]" = field(default=(), compare=False, repr=False)


def image_source(value: Any, root: Path | None = None) -> ImageSource:
    """Returns a handle on `value`, and opens no file and no connection. Relative paths start at `root`."""
    name = _EMBEDDED
    if isinstance(value, Mapping):
        if isinstance(value.get("path"), str) and value["path"]:
            name = f"{_EMBEDDED} {value['path'][-200:]!r}"
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key) is not None), value)
    if isinstance(value, str):
        return _named(value.strip(), lambda text: _from_text(text, root))
    if isinstance(value, ImageSource):
        return value
    if isinstance(value, os.PathLike):
        return _named(os.fsdecode(value), lambda text: _from_path(text, root))
    if isinstance(value, bytes | bytearray | memoryview):
        embedded = spool(bytes(value), name)
        return as_video(embedded) if name.lower().rstrip("'\"").endswith(VIDEO_SUFFIXES) else embedded
    if isinstance(value, Image.Image):
        with pixels.decoding(_PIL_IMAGE):
            data = _encode(value)
        return spool(data, _PIL_IMAGE)
    raise RowError("not an image", f"{reprlib.repr(value)} is not an image", _FORMS)


def video_source(value: Any) -> Video:
    """Returns a handle on a video: a file in any form that `image_source` takes, or a list of frames."""
    if not isinstance(value, list | tuple):
        return as_video(image_source(value))
    frames = tuple(image_source(frame) for frame in value)
    if not frames or any(isinstance(frame, Video) for frame in frames):
        raise RowError("not a video", f"{reprlib.repr(value)} is not a list of frames", "give a file, or its pictures")
    return FrameList(frames)


def as_video(source: ImageSource) -> Video:
    if isinstance(source, Video):
        return source
    return VideoFile(StreamedFile(source.path) if isinstance(source, FileImage) else source)


def _named(text: str, file_of: Callable[[str], ImageSource]) -> ImageSource:
    """Returns the handle for a name, which may choose pages with `#page=`, or show by its suffix that it is a video."""
    if text[:5].lower() == "data:":
        return as_video(file_of(text)) if text[5:11].lower() == "video/" else file_of(text)
    if pages := _PAGES.fullmatch(text):
        return Pages(file_of(pages[1]), int(pages[2]), int(pages[3] or pages[2]))
    source = file_of(text)
    return as_video(source) if source.name.lower().endswith(VIDEO_SUFFIXES) else source


def _from_text(text: str, root: Path | None) -> ImageSource:
    if text[:5].lower() == "data:":
        header, _, payload = text.partition(",")
        if header.lower().endswith(";base64"):
            return _from_base64(payload)
        return spool(unquote_to_bytes(payload.encode(errors="replace")), _EMBEDDED)
    if _BARE_BASE64.fullmatch(text):
        return _from_base64(text)
    scheme = _SCHEME.match(text)
    if scheme is None:
        return _from_path(text, root)
    kind, rest = scheme[1].lower(), text[scheme.end() :]
    if kind == "file":
        path = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
        return _from_path(unquote(path), root)
    if kind in ("http", "https") and len(text) <= _MAX_ADDRESS and text.isprintable():
        return RemoteImage(text)
    raise RowError("not an image", f"the address {reprlib.repr(text)} cannot be fetched", _FORMS)


def _from_base64(payload: str) -> ImageSource:
    # urllib's reader of data: URLs skips wrong characters in silence, and knows no unpadded or URL-safe base64.
    try:
        compact = "".join(unquote(payload).split()).rstrip("=")
        data = base64.b64decode(compact + "=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise RowError("damaged image", f"{_EMBEDDED} is not valid base64", "encode the image again") from error
    return spool(data, _EMBEDDED)


def _from_path(text: str, root: Path | None) -> ImageSource:
    if not text or len(text) > _MAX_ADDRESS or _UNPRINTABLE.search(text):
        raise RowError("not an image", f"{reprlib.repr(text)} is not a usable path", _FORMS)
    path = os.path.join(root or "", os.path.expanduser(text) if text.startswith("~/") else text)
    if ".." in path:  # after a symbolic link, ".." is not the folder that the text suggests
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
    return FileImage(os.path.abspath(path))


def _encode(image: Image.Image) -> bytes:
    """Returns the bytes of a PIL image's own file if it is still as that file has it, and otherwise a PNG."""
    pixels.check_sides(*image.size, _PIL_IMAGE)
    # Decoding one that is not loaded yet would leave the pixels of every image in the caller's list.
    if isinstance(image, ImageFile.ImageFile) and (data := _unloaded_file(image)):
        header = pixels.open_header(io.BytesIO(data), _PIL_IMAGE)
        if (header.size, header.mode) == (image.size, image.mode):  # `draft` changes these without loading
            return data
    buffer = io.BytesIO()
    pixels.as_seen(image, in_place=False).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _unloaded_file(image: ImageFile.ImageFile) -> bytes | None:
    if image.format not in ("JPEG", "MPO", "PNG") or not image.tile or image.tell():
        return None
    if image.fp is not None and not image.fp.closed:
        image.fp.seek(0)
        return image.fp.read()
    return Path(os.fsdecode(image.filename)).read_bytes() if image.filename else None
