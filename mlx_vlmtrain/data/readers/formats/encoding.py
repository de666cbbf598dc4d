"""The encoding of a text file, as chardet tells it."""

import codecs
import re
from pathlib import Path

import chardet

from ....errors import InputError
from ... import limits

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Code pages are named with --encoding: given more to choose from, chardet misreads many short Western files.
_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
_EVIDENCE = 1 << 14  # bytes of lines that are not ASCII
_MAX_SCAN = 256 * limits.MB
_CONTROLS = bytes(range(32)).replace(b"\n", b"")  # one stray NUL would make chardet say UTF-16
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4,}")  # Western text has only an accent here and there
_MAC_ACCENTS = re.compile(rb"[\x81\x87-\x8a\x8d-\x90\x9d\x9f]")  # next to unused in Windows-1252


def detect_encoding(path: Path, start: bytes) -> str:
    """`start` is the file's first bytes, which are enough if they hold a mark, or the NULs of UTF-16."""
    start_is_enough = start.startswith(BYTE_ORDER_MARKS) or start.count(0) > 2 + len(start) / 400
    sample = start if start_is_enough else _without_damage(_telling_lines(path))
    encoding = chardet.detect(sample, include_encodings=("ascii", *_CANDIDATES), compat_names=False)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not a text file. Fix: save the data as JSONL, JSON, CSV, TSV or Parquet.")
    if encoding == "cp1252" and not _looks_western(sample):
        raise InputError(
            f"{path} is not in UTF-8, UTF-16 or Windows-1252. Fix: name its encoding, as in --encoding cp1251, "
            "shift_jis, gbk or mac_roman, or save it as UTF-8 ('CSV UTF-8' in Excel)."
        )
    return "utf-8" if encoding == "ascii" else encoding


def _telling_lines(path: Path) -> bytes:
    """chardet looks only at the opening of what it is given, and the first accent may come much later."""
    sample = b"\n"  # or a line that starts with "OTTO" is taken for a font
    with path.open("rb") as file:
        while len(sample) < _EVIDENCE and file.tell() < _MAX_SCAN and (chunk := file.read(1 << 16)):
            chunk += file.readline(1 << 16)
            if not chunk.isascii():
                sample += b"".join(line + b"\n" for line in chunk.splitlines() if not line.isascii())
    return sample.translate(None, _CONTROLS)


def _without_damage(sample: bytes) -> bytes:
    """For one damaged byte in UTF-8, chardet names a code page, which would garble every other row."""
    text = sample.decode("utf-8", "ignore")
    sound_characters = len(text) - len(text.encode("ascii", "ignore"))
    damaged_bytes = len(sample) - len(text.encode())
    return text.encode() if sound_characters >= damaged_bytes else sample


def _looks_western(sample: bytes) -> bool:
    """chardet answers Windows-1252 for other scripts too, with as much confidence as for one accent."""
    high = sum(byte > 127 for byte in sample)
    in_runs = sum(map(len, _NOT_WESTERN.findall(sample)))
    return in_runs <= high / 3 and len(_MAC_ACCENTS.findall(sample)) <= high / 5
