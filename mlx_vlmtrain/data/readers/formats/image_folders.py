"""Folders of images with no table: a caption beside each image, or a folder for each class."""

import os
from collections.abc import Iterator
from pathlib import Path

from ....errors import InputError, RowError
from ... import limits
from ...conversation import Place
from ..listing import composed
from ..source import IMAGE_SUFFIXES, Reading, Record, Table
from .data_file import DataFile, check_decoded

_NOT_CAPTIONS = ("readme", "license", "licence", "classes", "labels")


def image_folder_table(folder: Path, files: list[Path], base: Path, reading: Reading) -> Table:
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(
            f"{folder} holds no images and no JSONL, JSON, CSV, TSV or Parquet file. "
            "Fix: give the folder that does, and unpack any archives."
        )
    texts = {composed(path.with_suffix("")): path for path in files if path.suffix.lower() == ".txt"}
    if any(_caption_of(image, texts) for image in images):
        reading.notes.append("each image's answer is the .txt file beside it")
        return Table(_captions(images, texts, base, reading))
    top = Path(os.path.commonpath([image.parent for image in images]))
    classes = [image.relative_to(top).parts[:-1] for image in images]
    if len({parts[0] for parts in classes if parts}) < 2:
        raise InputError(
            f"{folder} has images but no answers. Fix: add a metadata.csv with the columns file_name, question and "
            "answer; or put a .txt file beside each image; or sort the images into a folder for each class."
        )
    loose = RowError("no answer", "the image is in no class's folder", "move it into one")
    places = (Place(str(image.relative_to(base))) for image in images)
    rows = ({"image": image, "label": composed(parts[0])} if parts else loose for image, parts in zip(images, classes))
    reading.notes.append("each image's answer is the name of its folder")
    return Table(zip(places, rows))


def _caption_of(image: Path, texts: dict[str, Path]) -> Path | None:
    return texts.get(composed(image.with_suffix(""))) or texts.get(composed(image))  # a.txt or a.jpg.txt


def _captions(images: list[Path], texts: dict[str, Path], base: Path, reading: Reading) -> Iterator[Record]:
    used = set()
    for image in images:
        where, caption = Place(str(image.relative_to(base))), _caption_of(image, texts)
        if caption is None or not caption.is_file():
            yield where, RowError("no answer", f"there is no {image.stem}.txt beside it", "add it, or remove the image")
            continue
        used.add(caption)
        try:
            with DataFile(caption, caption.name, reading).text() as file:
                text = file.read(limits.MAX_TEXT_CHARS + 2).strip()
            check_decoded(text)
            yield where, {"image": image, "caption": text}
        except InputError:
            cause = f"{caption.name} is not text in {reading.options.encoding or 'UTF-8, UTF-16 or Windows-1252'}"
            yield where, RowError("invalid text", cause, "name its encoding with --encoding, or save it as UTF-8")
    orphan = RowError("missing image", "the caption has no image beside it", "add the image, or remove the file")
    for caption in texts.values():
        if caption not in used and caption.stem.lower() not in _NOT_CAPTIONS:
            yield Place(str(caption.relative_to(base))), orphan
