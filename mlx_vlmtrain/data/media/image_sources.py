"""Where the bytes of an image are: in a file, or in this process's spool."""

import io
import os
import stat
import tempfile
import threading
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import xxhash

from ...errors import InputError, RowError
from .. import limits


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

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


def check_byte_count(name: str, size: int) -> None:
    if size == 0:
        raise RowError("empty image", f"{name} is empty (0 bytes)", "copy or download the image again")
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
            raise RowError("unreadable image", f"{self.path} is not a regular file", "give the path of an image file")
        check_byte_count(self.path, status.st_size)
        return path, status

    def _unreadable(self, error: OSError) -> RowError:
        cause = f"{self.path} cannot be read ({error.strerror})"
        return RowError("unreadable image", cause, "check the path and its permissions")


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
    label: str = field(compare=False)

    @property
    def name(self) -> str:
        return self.label

    def open(self) -> IO[bytes]:
        return io.BytesIO(_SPOOL.get(self.digest))

    def stamp(self) -> str:
        return self.digest


class _Spool:
    """One unnamed temporary file, so the system reclaims it however the process ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._spans: dict[str, tuple[int, int]] = {}

    def put(self, data: bytes) -> str:
        digest = xxhash.xxh3_128_hexdigest(data)
        with self._lock:
            if digest not in self._spans:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(data)
                self._file.flush()
                self._spans[digest] = offset, len(data)
        return digest

    def get(self, digest: str) -> bytes:
        assert self._file is not None
        offset, size = self._spans[digest]
        return os.pread(self._file.fileno(), size, offset)


_SPOOL = _Spool()


def spool(data: bytes, name: str) -> SpooledImage:
    """Moves an image's bytes out of memory. Equal bytes are stored once."""
    check_byte_count(name, len(data))
    try:
        return SpooledImage(_SPOOL.put(data), name)
    except OSError as error:
        raise InputError(
            f"Embedded images cannot be written to {tempfile.gettempdir()} ({error.strerror}). "
            "Fix: free some space there, or set TMPDIR to a folder on a larger disk."
        ) from error
