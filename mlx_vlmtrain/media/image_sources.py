"""Where the bytes of an image are: in a file, in this process's spool, or at an http(s) address."""

import hashlib
import io
import os
import stat
import tempfile
import threading
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import IO

import xxhash

from ..errors import InputError, RowError
from ..system import limits
from ..system.files import replacing

_spool_file = cache(lambda: tempfile.TemporaryFile())  # noqa: SIM115 (unnamed, so even a kill leaves nothing)
_spool_lock = threading.Lock()
_spooled: dict[str, tuple[int, int]] = {}  # the offset and size of each digest's bytes
_copies: dict[str, "ImageSource"] = {}  # of downloads, by URL; the bytes are on disk


class ImageSource(ABC):
    """A small, hashable handle on an encoded image. Its methods raise RowError and are thread-safe."""

    __slots__ = ()

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call the image."""

    @abstractmethod
    def open(self) -> IO[bytes]: ...

    @abstractmethod
    def stamp(self) -> str:
        """A string that changes whenever the bytes do, found without reading them."""

    @property
    def files(self) -> "tuple[ImageSource, ...]":
        """Those that its bytes are in."""
        return (self,)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def content_digest(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]


@lru_cache(2**18)
def remembered_digest(file: ImageSource, stamp: str) -> str:
    """Many rows may name one frame, document or clip, which is read once for as long as its stamp stays the same."""
    return file.content_digest()


def check_byte_count(name: str, size: int) -> None:
    if size == 0:
        raise RowError("empty image", f"{name} is empty (0 bytes)", "copy or download the file again")
    if size > limits.MAX_IMAGE_BYTES:
        cause = f"{name} is {size // limits.MB:,} MB, and the limit is {limits.MAX_IMAGE_BYTES // limits.MB:,} MB"
        raise RowError("image too large", cause, "save a smaller copy")


@dataclass(frozen=True, slots=True)
class FileImage(ImageSource):
    path: str  # absolute

    @property
    def name(self) -> str:
        return self.path

    def open(self) -> IO[bytes]:
        try:
            return open(self._locate()[0], "rb")
        except OSError as error:
            raise self._unreadable(error) from error

    def stamp(self) -> str:
        path, status = self._locate()
        return f"{path!a} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _locate(self) -> tuple[str, os.stat_result]:
        try:
            path = self.path if os.path.exists(self.path) else _respell(self.path)
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            fix = "correct the path; a relative one starts at the data file's folder, or at --image-root"
            raise RowError("missing image", f"{self.path} does not exist", fix) from None
        except UnicodeEncodeError:
            raise RowError("unreadable image", f"this locale cannot spell {self.path!a}", "set PYTHONUTF8=1") from None
        except OSError as error:
            raise self._unreadable(error) from error
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise RowError("unreadable image", f"{self.path} is not a regular file", "give the path of a file")
        self._check_size(status.st_size)
        return path, status

    def _check_size(self, size: int) -> None:
        check_byte_count(self.path, size)

    def _unreadable(self, error: OSError) -> RowError:
        cause = f"{self.path} cannot be read ({error.strerror})"
        return RowError("unreadable image", cause, "check the path and its permissions")


@dataclass(frozen=True, slots=True)
class StreamedFile(FileImage):
    """One that is never in memory whole, and so may be of any size."""

    def _check_size(self, size: int) -> None:
        check_byte_count(self.path, min(size, 1))


def _respell(path: str) -> str:
    """The path as this disk spells it: macOS decomposes accents, and Windows writes backslashes."""
    found = ""
    for part in Path(path.replace("\\", "/")).parts:
        forms = (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part))
        match = next((form for form in forms if os.path.exists(os.path.join(found, form))), None)
        if match is None:
            return path
        found = os.path.join(found, match)
    return found


@dataclass(frozen=True, slots=True)
class SpooledImage(ImageSource):
    digest: str
    name: str = field(compare=False)

    def open(self) -> IO[bytes]:
        offset, size = _spooled[self.digest]
        return io.BytesIO(os.pread(_spool_file().fileno(), size, offset))

    def stamp(self) -> str:
        return self.digest


def spool(data: bytes, name: str) -> SpooledImage:
    """Moves an image's bytes out of memory. Equal bytes are stored once."""
    check_byte_count(name, len(data))
    digest = xxhash.xxh3_128_hexdigest(data)
    try:
        with _spool_lock:
            if digest not in _spooled:
                file = _spool_file()
                offset = file.seek(0, os.SEEK_END)
                file.write(data)
                file.flush()
                _spooled[digest] = offset, len(data)
    except OSError as error:
        raise InputError(
            f"Embedded images cannot be written to {tempfile.gettempdir()} ({error.strerror}). "
            "Fix: free some space there, or set TMPDIR to a folder on a larger disk."
        ) from error
    return SpooledImage(digest, name)


@dataclass(frozen=True, slots=True)
class RemoteImage(ImageSource):
    url: str

    @property
    def name(self) -> str:
        # A password or a signed query does not belong in a report.
        scheme, _, rest = self.url.partition("?")[0].partition("://")
        host, slash, path = rest.partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"

    def open(self) -> IO[bytes]:
        return self.fetch().open()

    def stamp(self) -> str:
        return self.fetch().stamp()

    def fetch(self, folder: Path | None = None) -> ImageSource:
        """The local copy, which is downloaded if there is none. It outlives the process only in `folder`."""
        from .downloads import download  # requests is slow to import, and most data has no use for it

        copy = _copies.get(self.url)
        if isinstance(copy, FileImage) and not os.path.exists(copy.path):  # the cache was cleared
            copy = None
        if folder is not None:
            path = folder.absolute() / xxhash.xxh3_128_hexdigest(self.url.encode())
            if not path.exists():
                _save(copy.read() if copy else download(self.url, self.name), path)
            copy = FileImage(str(path))
        elif copy is None:
            copy = spool(download(self.url, self.name), self.name)
        _copies[self.url] = copy
        return copy

    def forget(self) -> None:
        """Drops the copy, so that an error page served in place of the image is not kept for good."""
        copy = _copies.pop(self.url, None)
        if isinstance(copy, FileImage):
            Path(copy.path).unlink(missing_ok=True)


def _save(data: bytes, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as scratch:
            scratch.write_bytes(data)
    except OSError as error:
        raise InputError(
            f"Downloads cannot be saved in {path.parent} ({error.strerror}). "
            "Fix: choose another --cache-dir, or pass --no-cache."
        ) from error
