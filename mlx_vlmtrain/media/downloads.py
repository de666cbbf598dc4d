"""This module downloads the bytes at an http(s) address, within limits of time and size."""

import io
import os
import re
import time

import requests
import urllib3
from requests.adapters import HTTPAdapter

from ..errors import RowError
from ..system import limits

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# This retries failed connections alone. To retry a status, urllib3 would read the error page to its end, however long.
_RETRIES = urllib3.Retry(
    total=limits.MAX_RETRIES,
    connect=1,  # with no pause, so being offline is reported quickly
    read=1,
    respect_retry_after_header=False,
    retry_after_max=limits.MAX_RETRY_PAUSE_SECONDS,
)
_CONNECTIONS = HTTPAdapter(max_retries=_RETRIES)  # threads can share these, but not a Session


def download(url: str, name: str) -> bytes:
    session = requests.Session()
    session.mount("http://", _CONNECTIONS)
    session.mount("https://", _CONNECTIONS)
    session.max_redirects = limits.MAX_REDIRECTS
    session.headers["User-Agent"] = "mlx-vlmtrain"
    session.headers["Accept-Encoding"] = "identity"
    # requests reads a redirect's body without a cap, unless it is closed first.
    session.hooks["response"].append(lambda response, **_: response.close() if response.is_redirect else None)
    try:
        with _get(session, url) as response:
            return _body(response, name)
    except RowError:
        raise
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise _failed(name, _reason(error)) from error


def _get(session: requests.Session, url: str) -> requests.Response:
    """Sends the request, and asks a busy server again: after the pause that it names, or else after 0, 1 and 2 s."""
    certificates = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or True
    for retries in range(limits.MAX_RETRIES + 1):
        response = session.get(url, stream=True, timeout=limits.DOWNLOAD_SILENCE_SECONDS, verify=certificates)
        if response.status_code not in _BUSY_STATUSES or retries == limits.MAX_RETRIES:
            break
        response.close()
        time.sleep(_RETRIES.get_retry_after(response.raw) or retries)
    return response


def _body(response: requests.Response, name: str) -> bytes:
    if response.status_code != 200:
        raise _failed(name, f"HTTP {response.status_code}")
    deadline = time.monotonic() + limits.DOWNLOAD_TOTAL_SECONDS
    declared_size = int(response.headers.get("content-length", 0))
    body = io.BytesIO()
    # iter_content waits for a whole chunk, so a trickle would outlast the deadline.
    while chunk := response.raw.read1(limits.MB, decode_content=True):
        body.write(chunk)
        if max(declared_size, body.tell()) > limits.MAX_DOWNLOAD_BYTES:
            cause = f"{name} is over the download limit of {limits.MAX_DOWNLOAD_BYTES // limits.MB} MB"
            raise RowError("image too large", cause, "download it yourself and give its path")
        if time.monotonic() > deadline:
            raise _failed(name, f"not finished after {limits.DOWNLOAD_TOTAL_SECONDS:g} s")
    return body.getvalue()


def _reason(error: BaseException) -> str:
    """Describes the first error of a chain. Those around it quote the address, which may hold a secret."""
    earlier = error.__cause__ or error.__context__
    if earlier is not None:
        return _reason(earlier)
    if isinstance(error, TimeoutError):
        return f"no reply for {limits.DOWNLOAD_SILENCE_SECONDS:g} s"
    return re.sub(r"\S+://.*", "this address", str(error)) or type(error).__name__


def _failed(name: str, reason: str) -> RowError:
    fix = "check the address and the connection, or download the image and give its path"
    return RowError("download failed", f"{name} could not be downloaded ({reason})", fix)
