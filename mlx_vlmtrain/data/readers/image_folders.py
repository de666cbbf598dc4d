"""Folders of images with no table: a caption beside each image, or a folder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ...errors import InputError, RowError
from .. import limits
from .collect import IMAGE_SUFFIXES
from .source import Record, Table
from .textfiles import open_text

_NOT_CAPTIONS = ("readme", "license", "licence", "classes", "labels")


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def files_under(folder: Path) -> list[Path]:
    found: list[Path] = []
    seen = set()

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(filter(is_visible, folders), key=_composed)  # links can loop
        if real not in seen:
            found += [Path(parent, name) for name in sorted(filter(is_visible, names), key=_composed)]
        seen.add(real)
    return found


def _composed(name: object) -> str:
    """macOS may store é as e and an accent, which would be other tokens in a class name."""
    return unicodedata.normalize("NFC", str(name))


def image_folder_table(folder: Path, files: list[Path], base: Path) -> Table:
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(
            f"{folder} holds no images and no JSONL, JSON, CSV, TSV or Parquet file. "
            "Fix: give the folder that does, and unpack any archives."
        )
    texts = {_composed(path.with_suffix("")): path for path in files if path.suffix.lower() == ".txt"}
    if any(_caption_of(image, texts) for image in images):
        return Table(_captions(images, texts, base), notes=["each image's answer is the .txt file beside it"])
    top = Path(os.path.commonpath([image.parent for image in images]))
    classes = [image.relative_to(top).parts[:-1] for image in images]
    if len({parts[0] for parts in classes if parts}) < 2:
        raise InputError(
            f"{folder} has images but no answers. Fix: add a metadata.csv with the columns file_name, question and "
            "answer; or put a .txt file beside each image; or sort the images into a folder for each class."
        )
    loose = RowError("no answer", "the image is in no class's folder", "move it into one")
    records = (
        (str(image.relative_to(base)), {"image": image, "label": _composed(parts[0])} if parts else loose)
        for image, parts in zip(images, classes)
    )
    return Table(records, notes=["each image's answer is the name of its folder"])


def _caption_of(image: Path, texts: dict[str, Path]) -> Path | None:
    return texts.get(_composed(image.with_suffix(""))) or texts.get(_composed(image))  # a.txt or a.jpg.txt


def _captions(images: list[Path], texts: dict[str, Path], base: Path) -> Iterator[Record]:
    used = set()
    for image in images:
        where, caption = str(image.relative_to(base)), _caption_of(image, texts)
        if caption is None or not caption.is_file():
            yield where, RowError("no answer", f"there is no {image.stem}.txt beside it", "add it, or remove the image")
            continue
        used.add(caption)
        try:
            with open_text(caption, []) as file:
                yield where, {"image": image, "caption": file.read(limits.MAX_TEXT_CHARS + 2).strip()}
        except (InputError, UnicodeError):
            yield where, RowError("invalid text", f"{caption.name} is not text in a known encoding", "save it as UTF-8")
    for caption in texts.values():
        if caption not in used and caption.stem.lower() not in _NOT_CAPTIONS:
            orphan = RowError(
                "missing image", "the caption has no image beside it", "add the image, or remove the file"
            )
            yield str(caption.relative_to(base)), orphan
