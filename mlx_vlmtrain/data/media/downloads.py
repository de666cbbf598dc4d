"""Images at http(s) addresses: fetched once, within limits of time and size."""

import functools
import io
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import xxhash

from ...errors import InputError, RowError
from .. import limits
from .image_sources import FileImage, ImageSource, check_byte_count, spool

if TYPE_CHECKING:
    import httpx

_copies: dict[str, ImageSource] = {}  # by URL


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
        return self.fetch(None).open()

    def stamp(self) -> str:
        return self.fetch(None).stamp()

    def fetch(self, folder: Path | None) -> ImageSource:
        """The local copy, which is downloaded if there is none. It outlives the process only in `folder`."""
        copy = _copies.get(self.url)
        if isinstance(copy, FileImage) and not os.path.exists(copy.path):  # the cache was cleared
            copy = None
        if folder is not None:
            path = folder.absolute() / xxhash.xxh3_128_hexdigest(self.url.encode())
            if not path.exists():
                _save(copy.read() if copy else self._download(), path)
            copy = FileImage(str(path))
        _copies[self.url] = copy = copy or spool(self._download(), self.name)
        return copy

    def forget(self) -> None:
        """Drops the copy, so that an error page served in place of the image is not kept for good."""
        copy = _copies.pop(self.url, None)
        if isinstance(copy, FileImage):
            Path(copy.path).unlink(missing_ok=True)

    def _download(self) -> bytes:
        import httpx

        deadline = time.monotonic() + limits.DOWNLOAD_TOTAL_SECONDS
        url = self.url
        try:
            # Redirects are followed here, because httpx would read their bodies without a cap.
            for _ in range(limits.MAX_REDIRECTS + 1):
                with _client().stream("GET", url, timeout=limits.DOWNLOAD_SILENCE_SECONDS) as response:
                    if response.next_request is None:
                        return self._body(response, deadline)
                    url = str(response.next_request.url)
        except RowError:
            raise
        except httpx.TimeoutException as error:
            raise self._failed(f"no reply for {limits.DOWNLOAD_SILENCE_SECONDS:g} s") from error
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
            raise self._failed(str(error) or type(error).__name__) from error
        raise self._failed(f"more than {limits.MAX_REDIRECTS} redirects")

    def _body(self, response: "httpx.Response", deadline: float) -> bytes:
        if response.status_code != 200:
            raise self._failed(f"HTTP {response.status_code}")
        # One layer of gzip grows a chunk a thousandfold at most; other encodings have no such bound.
        if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip"):
            raise self._failed("the server compressed it in a way that was not asked for")
        self._check_size(int(response.headers.get("content-length", 0)))
        body = io.BytesIO()
        for chunk in response.iter_bytes():
            self._check_size(body.tell() + len(chunk))
            if time.monotonic() > deadline:
                raise self._failed(f"not finished after {limits.DOWNLOAD_TOTAL_SECONDS:g} s")
            body.write(chunk)
        check_byte_count(self.name, body.tell())
        return body.getvalue()

    def _check_size(self, size: int) -> None:
        if size > limits.MAX_DOWNLOAD_BYTES:
            cause = f"{self.name} is over the download limit of {limits.MAX_DOWNLOAD_BYTES // limits.MB} MB"
            raise RowError("image too large", cause, "download it yourself and give its path")

    def _failed(self, reason: str) -> RowError:
        fix = "check the address and the connection, or download the image and give its path"
        return RowError("download failed", f"{self.name} could not be downloaded ({reason})", fix)


@functools.cache
def _client() -> "httpx.Client":
    import httpx

    return httpx.Client(headers={"User-Agent": "mlx-vlmtrain", "Accept-Encoding": "identity"})


def _save(data: bytes, path: Path) -> None:
    """Writes under another name first, so that no process ever finds half a download."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
            file.write(data)
        os.replace(file.name, path)
    except OSError as error:
        raise InputError(
            f"Downloads cannot be saved in {path.parent} ({error.strerror}). "
            "Fix: choose another --cache-dir, or pass --no-cache."
        ) from error
