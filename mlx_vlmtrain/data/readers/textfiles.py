"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ...errors import InputError, RowError
from .. import limits
from .values import too_large

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_HIGH_BYTES = bytes(range(128, 256))
_EVIDENCE = 2000  # non-ASCII bytes that are enough to tell encodings apart
_MAX_SCAN = 256 * limits.MB


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > 2 + len(start) / 400:  # a stray NUL costs only its row
            raise InputError(f"{path} is not a text file. Fix: save the data as JSONL, JSON, CSV, TSV or Parquet.")
        file.seek(0)
        sample, high = b"", 0
        while high < _EVIDENCE and file.tell() < _MAX_SCAN and (chunk := file.read(1 << 16) + file.readline(1 << 16)):
            if not chunk.isascii():
                sample += b"\n".join(line for line in chunk.split(b"\n") if not line.isascii()) + b"\n"
                high += len(chunk) - len(chunk.translate(None, _HIGH_BYTES))
    text = sample.decode("utf-8", "surrogateescape")
    invalid = len(_UNDECODED.findall(text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if valid >= invalid:  # UTF-8, perhaps with some damaged rows, which are reported one by one
        return "utf-8"
    # Western text has an accent here and there. Long runs of high bytes are another script,
    # and these bytes are the common accents of Mac Roman but next to unused in Windows-1252.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample)))
    mac_accents = len(re.findall(rb"[\x81\x87-\x8a\x8d-\x90\x9d\x9f]", sample))
    if in_runs > high / 3 or mac_accents > high / 5:
        raise InputError(
            f"{path} is not in UTF-8, UTF-16 or Windows-1252. Fix: save it as UTF-8 ('CSV UTF-8' in Excel)."
        )
    return "cp1252"


def open_text(path: Path, notes: list[str]) -> TextIO:
    """Opens with every kind of line end read as \\n, and notes an unusual encoding."""
    encoding = detect_encoding(path)
    if not encoding.startswith("utf-8"):
        notes.append(f"read as {'Windows-1252' if encoding == 'cp1252' else encoding.upper()}")
    wide = encoding.startswith(("utf-16", "utf-32"))
    return path.open(encoding=encoding, errors="surrogatepass" if wide else "surrogateescape")


def check_decoded(text: str) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        cause = f"the byte 0x{ord(found[0]) - 0xDC00:02X} does not fit the encoding of the rest of the file"
        raise RowError("invalid text", cause, "retype that character, and save the file as UTF-8")


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """A line past the limit ends the reading: finding its end could take any time."""
    number = 0
    while line := file.readline(limits.MAX_ROW_CHARS + 1):
        number += 1
        if len(line) > limits.MAX_ROW_CHARS:
            raise InputError(f"{name}:{number}: {row_too_long()}")
        yield line


def row_too_long() -> RowError:
    return too_large(f"{limits.MAX_ROW_CHARS // limits.MB} MB")
