"""Lists what is to be labelled, with any answers that the data has. It opens no picture, so it is quick."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ..config import TrainConfig
from ..data.conversation import BadRow, Conversation
from ..errors import InputError
from ..ingest import ReadOptions
from ..ingest.archives import is_archive
from ..ingest.existing_answers import ExistingAnswers, read_existing_answers
from ..ingest.listing import composed
from ..ingest.questions import read_questions
from ..media.image_sources import FileImage, FrameList, ImageSource, VideoFile
from ..preprocessing.loading import read_options
from ..system.console import counted
from ..unused_inputs import UnusedInputs, first_few

NO_BOXES = (
    "review does not draw boxes. To correct them in Label Studio, give predict an --output-path that ends with .json."
)
_UNASKED = "\N{INVISIBLE SEPARATOR}?"  # stands in for the question of a row that has none


@dataclass(frozen=True, slots=True)
class Item:
    """An item is one card of the page: a picture, a document or a clip, or the several that one row shows."""

    key: str  # by which the labels file knows it
    name: str
    images: tuple[ImageSource, ...] = ()
    question: str = ""  # its own, if it has one
    fault: str | None = None  # why its row cannot be read


class Existing(NamedTuple):
    answer: str
    split: str | None
    is_guess: bool


@dataclass(frozen=True)
class Keys:
    """Names pictures from the labels file's folder, so that the two can move together."""

    folder: Path
    with_question: bool = False  # the data asks several questions, so a picture may have several rows

    def paths(self, images: Sequence[ImageSource]) -> list[str]:
        # A name that starts otherwise could be taken for a formula, a list or an address.
        names = (_relative(image.name, str(self.folder)) for image in images)
        return [name if name[0] == "." or (name[0].isalnum() and ":" not in name) else f"./{name}" for name in names]

    def of(self, images: Sequence[ImageSource], question: str) -> str:
        return json.dumps([*map(composed, self.paths(images)), *[question.strip()] * self.with_question])


@dataclass
class Data:
    path: Path
    keys: Keys
    items: list[Item]
    existing: dict[str, Existing] = field(default_factory=dict)  # by key
    are_classes: bool = False  # the existing answers are the names of folders
    warnings: list[str] = field(default_factory=list)


def read_data(path: Path, labels_file: Path, config: TrainConfig) -> Data:
    if is_archive(path):
        raise InputError(f"{path} is an archive. Unpack it, and give --data the folder.")
    own = (os.path.relpath(labels_file, path) + ending for ending in ("", ".bak"))
    options = replace(read_options(config), prompt=_UNASKED, ignore=(*config.ignore, *own))
    if labels_file.exists() and path.is_dir():  # the columns may be those of the labels file alone
        options = replace(options, columns={}, trained_columns=options.columns)
    try:
        rows, _, warnings = read_questions(path, options)
    except InputError as error:
        hint = " If a table in the folder is not about its pictures, leave it out with --ignore NAME." * path.is_dir()
        raise InputError(f"{error}{hint}") from None
    sound = [_checked(row, options) for row in rows if isinstance(row, Conversation)]
    keys = Keys(labels_file.parent, len({_question(row) for row in sound} - {""}) > 1)
    root = str(path if path.is_dir() else path.parent)
    items: dict[str, Item] = {}
    for row in rows:
        if isinstance(row, BadRow):
            items[str(row)] = Item(str(row), str(row.where), fault=f"{row.cause}. Fix: {row.fix}.")
        else:
            key, name = keys.of(row.images, _question(row)), ", ".join(_relative(own.name, root) for own in row.images)
            item = Item(key, name, tuple(row.images), _question(row))
            is_text = all(own.name == own.name.encode(errors="replace").decode() for own in row.images)
            items.setdefault(
                key, item if is_text else Item(key, name, fault="Its name is not Unicode. Fix: rename it.")
            )
    data = Data(path, keys, list(items.values()), warnings=warnings)
    if not UnusedInputs(config.ignore).is_ignored("answers") and path.resolve() != labels_file.resolve():
        _add_existing(data, _existing_answers(path, options))
    return data


def _existing_answers(path: Path, options: ReadOptions) -> ExistingAnswers:
    try:
        return read_existing_answers(path, options)
    except InputError as error:
        raise InputError(f"{error} To label the pictures afresh instead, give --ignore answers.") from None


def _add_existing(data: Data, found: ExistingAnswers) -> None:
    clashes = []
    for row, split in found.rows:
        if row.annotation:
            raise InputError(f"{row.where} has boxes, and {NO_BOXES} To give other labels, give --ignore answers.")
        new = Existing(row.turns[-1].text.strip(), split, row.is_unchecked)
        clashes += [row.where] * (data.existing.setdefault(data.keys.of(row.images, _question(row)), new)[0] != new[0])
    data.are_classes = found.are_classes
    if found.rows:  # the first reading had no use for the files that hold them
        data.warnings = [warning for warning in data.warnings if not warning.startswith("Not used")]
    if found.bad:
        data.warnings.append(f"The answers of {counted(len(found.bad), 'row')} cannot be read: {found.bad[0]}")
    if clashes:
        data.warnings.append(f"{first_few(clashes)} answered a picture again. It has only its first answer here.")


def _checked(row: Conversation, options: ReadOptions) -> Conversation:
    """Refuses a row that the labels file could not name, or could not ask again."""
    asked = [turn for turn in row.turns[:-1] if (turn.role, turn.text) != ("system", options.system)]
    if len(asked) > 1 or not row.images:
        raise InputError(
            f"{row.where} is not one question about a picture, which is what review shows. Give a system message as "
            "--system, or correct such rows in the file that predict writes."
        )
    for image in row.images:
        is_part = isinstance(image, FrameList) or (isinstance(image, VideoFile) and (image.start or image.end))
        if is_part or not isinstance(image.files[0], FileImage):
            raise InputError(f"{row.where} shows {image.name}, which is not a file on this disk. Save it as one.")
    return row


def _question(row: Conversation) -> str:
    text = row.turns[-2].text.strip()
    return "" if text == _UNASKED else text


def _relative(name: str, start: str) -> str:
    folder, own = os.path.split(name)
    return os.path.join(_way(start, folder), own)


@lru_cache(4096)
def _way(start: str, folder: str) -> str:
    """Returns the path from one folder to another. After a link, ".." is not the folder that the text suggests."""
    way = os.path.relpath(os.path.realpath(folder), os.path.realpath(start))
    return "" if way == "." else way
