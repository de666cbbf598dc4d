"""Images in every form that data holds them: named lazily, opened as a person sees them."""

import base64
import contextlib
import hashlib
import io
import os
import re
import reprlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import xxhash
from PIL import Image, ImageFile

from ...errors import RowError
from . import pixels
from .image_sources import FileImage, ImageSource, RemoteImage, spool

__all__ = ["ImageInfo", "ImageSource", "image_source", "inspect_image", "open_image"]

_EMBEDDED = "the embedded image"
_FORMS = "give a path, a file://, data: or http(s) URL, bytes or a PIL image"
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]{1,20})://")
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|UklGR|R0lGOD)[A-Za-z0-9+/=\s]{40,}")  # JPEG, PNG, WebP, GIF
_UNPRINTABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the gap stands for undecodable bytes of file names
_MAX_ADDRESS = 8192
_MAX_PIXELS_DECODING = 64_000_000
_decoding: list[int] = []  # the pixels of each image that a thread is decoding
_decoding_changed = threading.Condition()


@dataclass(frozen=True, slots=True)
class ImageInfo:
    digest: str  # xxh3_128 of the encoded bytes
    width: int  # upright
    height: int
    orientation: int = 1  # the EXIF turn that makes the stored picture upright
    pages: int = 1  # of a TIFF
    is_animated: bool = False
    thumbprint: bytes = field(default=b"", compare=False, repr=False)  # the upright picture in a few RGB pixels


def image_source(value: Any, root: Path | None = None) -> ImageSource:
    """A handle on `value` that opens no file and no connection. Relative paths start at `root`."""
    name = _EMBEDDED
    if isinstance(value, Mapping):
        if isinstance(value.get("path"), str) and value["path"]:
            name = f"{_EMBEDDED} {value['path'][-200:]!r}"
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key) is not None), value)
    if isinstance(value, str):
        return _from_text(value.strip(), root)
    if isinstance(value, ImageSource):
        return value
    if isinstance(value, os.PathLike):
        return _from_path(os.fsdecode(value), root)
    if isinstance(value, bytes | bytearray | memoryview):
        return spool(bytes(value), name)
    if isinstance(value, Image.Image):
        with pixels.decoding("the PIL image"):
            data = _encode(value)
        return spool(data, "the PIL image")
    raise RowError("not an image", f"{reprlib.repr(value)} is not an image", _FORMS)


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
    pixels.check_size(image, "the PIL image")
    if isinstance(image, ImageFile.ImageFile) and image.format in ("JPEG", "MPO", "PNG"):
        # Decoding one that is not loaded yet would leave the pixels of every image in the caller's list.
        is_untouched = image.tile and not image.tell() and not image.decoderconfig
        if is_untouched and image.fp is not None and not image.fp.closed:
            image.fp.seek(0)
            return image.fp.read()
        if is_untouched and image.filename:
            return Path(os.fsdecode(image.filename)).read_bytes()
    buffer = io.BytesIO()
    pixels.as_seen(image, in_place=False).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def open_image(source: ImageSource) -> Image.Image:
    """The image upright, in 8-bit RGB, with transparency on white."""
    with source.open() as file, pixels.decoding(source.name):
        return pixels.as_seen(pixels.open_header(file, source.name), in_place=True)


def inspect_image(source: ImageSource) -> ImageInfo:
    """Decodes the whole image, which is the only way to find a truncated one, and keeps no pixels."""
    with source.open() as file, pixels.decoding(source.name):
        image = pixels.open_header(file, source.name)
        width, height = image.size
        with _room_to_decode(width * height), contextlib.closing(image):
            extent = None
            if image.format in ("JPEG", "MPO"):
                # This reads every coefficient, but writes as little as 1/64 of the pixels.
                _, extent = image.draft(None, (4 * pixels.THUMBPRINT_SIDE,) * 2) or (None, None)
                image.load()
            else:
                image.load()
                width, height = image.size  # some decoders turn the image themselves
            orientation = pixels.orientation(image)
            thumbprint = pixels.thumbprint(image, extent)  # which also fails on a mode that cannot be converted
            is_animated = image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
            pages = pixels.page_count(image)
        with source.open() as again:  # Pillow may have closed the first
            digest = hashlib.file_digest(again, xxhash.xxh3_128)  # type: ignore[call-overload]
    if orientation >= 5:
        width, height = height, width
    return ImageInfo(digest.hexdigest(), width, height, orientation, pages, is_animated, thumbprint)


@contextlib.contextmanager
def _room_to_decode(count: int) -> Iterator[None]:
    """Lets threads decode many small images at once, and a huge one only alone."""
    with _decoding_changed:
        _decoding_changed.wait_for(lambda: not _decoding or sum(_decoding) + count <= _MAX_PIXELS_DECODING)
        _decoding.append(count)
    try:
        yield
    finally:
        with _decoding_changed:
            _decoding.remove(count)
            _decoding_changed.notify_all()
