"""Finds the picture that a cell names: by its path, or else by its name or number among the data's pictures."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from ...errors import RowError
from ..media.image_sources import FileImage, ImageSource
from ..media.images import image_source
from .archives import is_archive, unpacked
from .columns import listed, plain
from .listing import composed, shared_start
from .source import IMAGE_SUFFIXES, Reading
from .splits import kind_of, split_in

_DEEPEST = 5  # folders
_LONGEST_NAME = 1024
# Beside a data file, which may lie in a home folder, only folders with such names are searched.
_LIKELY_FOLDER = re.compile(r"image|img|photo|pic|jpe?g|png|scan|frame|upload|media|files|data|train|val|test", re.I)
_PICTURE_COLUMN = re.compile(r"(\w*_)?(image|img|photo|picture|pic|screenshot)s?_?(ids?|names?|no|num\w*|key|ref)?")
_UPLOAD_PREFIX = re.compile(r"\A[0-9a-f]{8}-")  # Label Studio's


def is_image(cell: Any) -> bool:
    cell = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(cell, str | os.PathLike):
        text = str(cell).strip().lower()
        return text.startswith("data:image/") or text.partition("?")[0].endswith(IMAGE_SUFFIXES)
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"})


def names_pictures(column: str) -> bool:
    """Such as `image_id`."""
    return _PICTURE_COLUMN.fullmatch(plain(column)) is not None and not plain(column).startswith(("num_", "n_", "has_"))


class Uploaded(str):
    """A path on a labelling tool's server, of which only the end can be trusted."""


class Pictures:
    """Those of one table."""

    def __init__(self, root: Path | None, table_name: str, reading: Reading) -> None:
        given = reading.options.image_root
        self.root, self.reading = Path(given).expanduser() if given else root, reading
        self._top = self.root if given else reading.folder or root
        self._table_stem = Path(table_name).name.partition(".")[0]
        self._known: dict[str, ImageSource] = {}
        self._is_bare: dict[str, bool] = {}  # by folder: it holds no picture

    def source(self, value: Any) -> ImageSource:
        if type(value) is int and self.find(value):
            value = str(value)
        if not isinstance(value, str) or len(value) > _LONGEST_NAME:
            found = image_source(value, self.root)
        else:
            found = self._known.get(value) or self._known.setdefault(value, self._located(value))
        if isinstance(found, FileImage):
            self.reading.pictures.add(found.path)
        return found

    def find(self, name: Any) -> list[Path]:
        """The pictures that a name or a number could mean. If the table's split has some, only those."""
        if not isinstance(name, str | int) or self._top is None:
            return []
        *folders, own = PurePosixPath(composed(name).strip().replace("\\", "/")).parts or [""]
        keys = [own, _UPLOAD_PREFIX.sub("", own) if isinstance(name, Uploaded) else own, f"#{own.lstrip('0')}"]
        found = next((self._by_name[key] for key in keys if key in self._by_name and own), [])
        folders = [folder for folder in folders if folder not in (".", "..")]
        depths = [_shared_ending(folders, path.parent.parts) for path in found]
        if not (self.reading.options.image_root or isinstance(name, Uploaded)) and max(depths, default=0) < len(
            folders
        ):
            return []  # cats/1.jpg is not dogs/1.jpg
        found = [path for path, depth in zip(found, depths) if depth == max(depths)]
        wanted = kind_of(split_in(self._table_stem) or "train")
        return [path for path in found if wanted in self._splits_of(path)] or found

    def exists(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self.root or "", path))

    def _located(self, text: str) -> ImageSource:
        is_uploaded = isinstance(text, Uploaded)
        direct = image_source(text, self.root)
        if not isinstance(direct, FileImage) or os.path.exists(direct.path):
            return direct
        # A file that is missing from a folder of pictures is missing: one of its name elsewhere may be another.
        if is_image(text) and not is_uploaded and not self._holds_no_picture(os.path.dirname(direct.path)):
            return direct
        found = self.find(text)
        if len(found) > 1:
            cause = f"{text!r} could be any of {listed(str(path)[-40:] for path in found)}"
            raise RowError("ambiguous image", cause, "give its path, or name its folder with --image-root")
        if not found:
            return direct
        folder = os.path.relpath(found[0].parent, self._top).split(os.sep)[0]
        self.reading.note(f"pictures found by name{'' if folder.startswith('.') else f' in {folder}'}")
        return FileImage(os.path.abspath(found[0]))

    def _holds_no_picture(self, folder: str) -> bool:
        if folder not in self._is_bare:
            _, _, names = next(os.walk(folder), ("", [], []))
            self._is_bare[folder] = not any(name.lower().endswith(IMAGE_SUFFIXES) for name in names)
        return self._is_bare[folder]

    def _splits_of(self, path: Path) -> set[str | None]:
        return {kind_of(split_in(part) or "") for part in Path(os.path.relpath(path.parent, self._top)).parts[-3:]}

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """Also by stem, and by `#` and the number that ends the stem: COCO's id 9 is 000000000009.jpg."""
        assert self._top
        is_chosen = bool(self.reading.options.image_root or self.reading.folder)
        paths = list(self._walk(self._top, only_likely=not is_chosen))
        if not paths:
            archives = [path for path in sorted(self._top.glob("*")) if is_archive(path) and self._is_likely(path.name)]
            paths = [path for archive in archives for path in self._walk(unpacked(archive, self.reading), False)]
        index: dict[str, list[Path]] = {}
        for path in paths:
            name = composed(path.name)
            stem = name.rpartition(".")[0]
            padded = re.search(r"(?:\A|_)0+(\d*)\Z", stem)
            for key in (name, stem, *([f"#{padded[1]}"] if padded else [])):
                index.setdefault(key, []).append(path)
        return index

    def _walk(self, top: Path, only_likely: bool) -> Iterator[Path]:
        for folder, inner, names in os.walk(top, followlinks=True):
            here = Path(folder)
            depth = len(here.parts) - len(top.parts)
            wanted = [name for name in inner if depth or not only_likely or self._is_likely(name)]
            inner[:] = sorted(name for name in wanted if name[0] != "." and name != "__MACOSX" and depth < _DEEPEST)
            yield from (
                here / name for name in sorted(names) if name[0] != "." and name.lower().endswith(IMAGE_SUFFIXES)
            )

    def _is_likely(self, name: str) -> bool:
        return bool(_LIKELY_FOLDER.search(name)) or name.partition(".")[0] == self._table_stem


def _shared_ending(first: list[str], second: tuple[str, ...]) -> int:
    return shared_start(first[::-1], [composed(part) for part in second[::-1]])
