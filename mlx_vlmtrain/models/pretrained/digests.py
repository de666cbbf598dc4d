"""This module tells weight files apart without reading gigabytes."""

from collections.abc import Iterable
from pathlib import Path

import xxhash

_SAMPLE_BYTES = 2**16


def sample_digest(files: Iterable[Path]) -> str:
    """Hashes pieces that are spread over each file."""
    digest = xxhash.xxh3_64()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(size // 256, _SAMPLE_BYTES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
