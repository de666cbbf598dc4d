"""What `check` printed for large data, which it prints again as long as nothing that it read has changed."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ..config import TrainConfig, cache_folder
from ..models.pretrained.pretrained import Pretrained
from ..sources import as_sources, written_sources
from ..system.files import replacing

FEWEST_ROWS = 1000  # fewer are checked again about as quickly
_LIBRARIES = ("mlx", "transformers", "tokenizers", "pillow", "pypdfium2", "pyarrow", "openpyxl", "chardet", "jinja2")


class Printed(NamedTuple):
    warnings: list[str]
    summary: str


class Remembered:
    """Only for data on this disk: a hub dataset may change without a sign."""

    def __init__(self, model: str | None, data: Any, config: TrainConfig, style: str) -> None:
        self._started, self._file = time.time_ns(), None
        sources, cache = written_sources(as_sources(data)), cache_folder(config)
        places = (
            settings.get(name) for settings in (*sources, vars(config)) for name in ("data", "val_data", "image_root")
        )
        self._places = [Path(place).expanduser() for place in places if place]
        if cache and model and sources and all(map(Path.exists, self._places)):
            code = _stamp(map(str, sorted(Path(__file__).parents[1].rglob("*.py"))))
            asked = [str(Pretrained(model).folder), sources, asdict(config), style, os.getcwd()]
            self._file = cache / f"check-{_digest([*asked, code, *map(version, _LIBRARIES)])}.cache"

    def recall(self) -> Printed | None:
        if self._file is None:
            return None
        with suppress(OSError, ValueError):
            paths, printed, seal = json.loads(self._file.read_bytes())
            if seal == _digest([printed, _stamp(paths)]):
                return Printed(*printed)
        return None

    def keep(self, printed: Printed, inputs: Iterable[Path]) -> None:
        """A folder's own stamp tells of files that come or go."""
        if self._file is None:
            return
        files = list(dict.fromkeys(map(str, inputs)))
        paths = files + [folder for place in self._places for folder, _, _ in os.walk(place)]
        with suppress(OSError):  # the next check is then as slow as this one
            if all(os.stat(path).st_ctime_ns < self._started for path in files if os.path.exists(path)):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._file, durable=False) as scratch:
                    scratch.write_text(json.dumps([paths, printed, _digest([printed, _stamp(paths)])]))


def _stamp(paths: Iterable[str]) -> str:
    stamps: list[Any] = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except FileNotFoundError:
            stamps.append(path)
    return _digest(stamps)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode())
