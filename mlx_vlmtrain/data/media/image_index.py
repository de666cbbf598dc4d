"""Checks every distinct image once, in threads, and remembers the result between runs."""

import contextlib
import os
import sqlite3
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any

import xxhash
from PIL import ImageFile

from ...errors import RowError
from ...system.console import progress, warn
from .downloads import RemoteImage
from .images import ImageInfo, ImageSource, inspect_image

_INDEX_FILE = "images-v2.sqlite"  # a new name whenever inspect_image would answer differently
_MAX_THREADS = 8
_MAX_QUEUED = 256
_COMMIT_EVERY = 200


def inspect_images(sources: Iterable[ImageSource], cache_dir: Path | None) -> dict[ImageSource, ImageInfo | RowError]:
    """What each image is, or why it cannot be used. Faults are not remembered: they are tried again."""
    distinct = list(dict.fromkeys(sources))
    if not distinct:
        return {}
    remote = any(isinstance(source, RemoteImage) for source in distinct)
    downloads = cache_dir / "downloads" if cache_dir else None
    index = _Index(cache_dir / _INDEX_FILE if cache_dir else None)
    pool = ThreadPoolExecutor(_MAX_THREADS if remote else min(_MAX_THREADS, os.cpu_count() or 1))
    queued: deque[Future[ImageInfo | RowError]] = deque()
    results: dict[ImageSource, ImageInfo | RowError] = {}
    try:
        with progress(distinct, desc="Checking images", unit="image", leave=False, delay=1) as bar:
            for source in bar:
                for ahead in distinct[len(results) + len(queued) : len(results) + _MAX_QUEUED]:
                    queued.append(pool.submit(_inspect, ahead, index, downloads))
                results[source] = queued.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        index.close()
    return results


def _inspect(source: ImageSource, index: "_Index", downloads: Path | None) -> ImageInfo | RowError:
    try:
        if isinstance(source, RemoteImage):
            source.fetch(downloads)
        key = xxhash.xxh3_128_hexdigest(source.stamp().encode())
        info = index.get(key)
        if info is None:
            info = inspect_image(source)
            if not ImageFile.LOAD_TRUNCATED_IMAGES:  # a host program that set this hid any truncation
                index.put(key, info)
        return info
    except RowError as error:
        if isinstance(source, RemoteImage):
            source.forget()
        return RowError(error.kind, error.cause, error.fix)  # the original's traceback holds pixels


class _Index:
    """A cache that can only cost time: a damaged file is replaced, and an unusable one is left alone."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = Lock()
        self._db: sqlite3.Connection | None = None
        self._pending: list[tuple[str, str, str]] = []
        self._replaced = False

    def get(self, key: str) -> ImageInfo | None:
        with self._lock:
            rows = self._run("SELECT CAST(info AS BLOB), CAST(seal AS BLOB) FROM images WHERE key = ?", (key,))
        for info, seal in rows:
            if info and seal == _seal(key, info).encode():  # SQLite does not notice a changed byte
                digest, *numbers = info.decode().split()
                return ImageInfo(digest, *map(int, numbers))
        return None

    def put(self, key: str, info: ImageInfo) -> None:
        text = f"{info.digest} {info.width} {info.height} {info.orientation}"
        with self._lock:
            self._pending.append((key, text, _seal(key, text.encode())))
            if len(self._pending) >= _COMMIT_EVERY:
                self._commit()

    def close(self) -> None:
        with self._lock:
            self._commit()
            self._disconnect()
            self._path = None

    def _commit(self) -> None:
        if self._pending:
            slots = ",".join(["(?,?,?)"] * len(self._pending))
            self._run(f"INSERT OR REPLACE INTO images VALUES {slots}", sum(self._pending, ()))
            self._pending.clear()

    def _run(self, statement: str, values: tuple[str, ...]) -> list[Any]:
        while self._path is not None:
            try:
                if self._db is None:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    self._db = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
                    self._db.execute("CREATE TABLE IF NOT EXISTS images (key TEXT PRIMARY KEY, info, seal)")
                return self._db.execute(statement, values).fetchall()
            except (sqlite3.Error, OSError, UnicodeError) as error:
                self._disconnect()
                busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                if self._replaced or busy:
                    warn(f"{self._path} cannot be used ({error}), so the next run will check the images again.")
                    self._path = None
                else:
                    self._replaced = True
                    with contextlib.suppress(OSError):  # then the second attempt fails, and warns
                        self._path.unlink()
        return []

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


def _seal(key: str, info: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(key.encode() + info)
