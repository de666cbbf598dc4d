"""Checks every distinct image once, in threads, and remembers the result between runs."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash
from PIL import ImageFile

from ...errors import RowError
from ...system.console import progress, warn
from .image_sources import ImageSource, RemoteImage
from .images import ImageInfo, inspect_image

_INDEX_FILE = "images-v4.txt"  # a new name whenever inspect_image would answer differently
_MAX_THREADS = 8
_BATCH = 256  # images between saves


def inspect_images(sources: Iterable[ImageSource], cache_dir: Path | None) -> dict[ImageSource, ImageInfo | RowError]:
    """What each image is, or why it cannot be used. Faults are not remembered: they are tried again."""
    distinct = list(dict.fromkeys(sources))
    any_remote = any(isinstance(source, RemoteImage) for source in distinct)
    pool = ThreadPoolExecutor(_MAX_THREADS if any_remote else min(_MAX_THREADS, os.cpu_count() or 1))
    index = _Index(cache_dir / _INDEX_FILE if cache_dir and distinct else None)

    def check(source: ImageSource) -> ImageInfo | RowError:
        try:
            if cache_dir and isinstance(source, RemoteImage):
                source.fetch(cache_dir / "downloads")
            return index.inspect(source)
        except RowError as error:
            if isinstance(source, RemoteImage):
                source.forget()
            return RowError(error.kind, error.cause, error.fix)  # the original's traceback holds pixels

    results: list[ImageInfo | RowError] = []
    try:
        with progress(total=len(distinct), desc="Checking images", unit="image", leave=False, delay=1) as bar:
            for start in range(0, len(distinct), _BATCH):
                for result in pool.map(check, distinct[start : start + _BATCH]):
                    results.append(result)
                    bar.update()
                index.save()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return dict(zip(distinct, results))


class _Index:
    """A sealed line for each image, only ever appended: writers need no lock, and damage costs only its lines."""

    # SQLite and diskcache miss a changed byte and fail on a damaged file, and diskcache unpickles what it finds.
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lines: dict[str, str] = {}
        self._unsaved: list[str] = []
        if path:
            with suppress(OSError), path.open(encoding="ascii", errors="replace") as file:
                self._lines = {line.partition(" ")[0]: line for line in file}

    def inspect(self, source: ImageSource) -> ImageInfo:
        key = _hash(source.stamp())
        text, _, seal = self._lines.get(key, "").strip().rpartition(" ")
        if seal == _hash(text):
            _, digest, thumbprint, *numbers = text.split()
            width, height, orientation, pages, is_animated = map(int, numbers)
            return ImageInfo(digest, width, height, orientation, pages, bool(is_animated), bytes.fromhex(thumbprint))
        info = inspect_image(source)
        if not ImageFile.LOAD_TRUNCATED_IMAGES:  # a host program that set this hid any truncation
            facts = f"{info.width} {info.height} {info.orientation} {info.pages} {info.is_animated:d}"
            text = f"{key} {info.digest} {info.thumbprint.hex()} {facts}"
            self._unsaved.append(f"\n{text} {_hash(text)}")  # the break comes first: the file may have been cut short
        return info

    def save(self) -> None:
        if self._path and self._unsaved:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:
                    file.write("".join(self._unsaved).encode())
            except OSError as error:
                warn(f"{self._path} cannot be used ({error}), so the next run will check the images again.")
                self._path = None
        self._unsaved.clear()


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
