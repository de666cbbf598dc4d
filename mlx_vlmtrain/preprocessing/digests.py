"""This module computes the digests that identify a row's pictures, and all the rows of a run.

A digest depends on content alone, so it stays the same when rows move or their files are renamed.
"""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from ..config import TrainConfig, has_own_rewards
from ..data.example import Example, PlacedImage, examples_digest
from ..media.documents import first_page
from ..media.image_sources import FrameList, VideoFile, remembered_digest
from ..objectives import objective_named


def pictures_of(example: Example) -> list[str]:
    """Returns a digest of each picture, page, listed frame and part of a clip, or else of the row's questions."""
    digests = [digest for image in example.images for digest in _pictures_in(image)]
    return digests or [_questions_digest(example)]


def files_of(example: Example) -> list[str]:
    """Returns what `pictures_of` does, except that a page stands for its document, and a part for its clip."""
    return [digest for image in example.images for digest in files_in(image)] or [_questions_digest(example)]


def files_in(image: PlacedImage) -> list[str]:
    source = image.source
    if isinstance(source, VideoFile):
        return [remembered_digest(VideoFile(source.file)) if source.start or source.end else image.info.digest]
    if isinstance(source, FrameList) or first_page(source) > 1:
        return [remembered_digest(file) for file in source.files]
    return [image.info.digest]


def data_digest(examples: Sequence[Example], config: TrainConfig) -> str:
    """Returns a digest of all that a run learns from. That includes cells that only the objective or rewards read."""
    seen, objective = examples_digest(examples), objective_named(config.algorithm)
    if not (objective.reads_prompts() or objective.fields):
        return seen
    digest, reads_columns = xxhash.xxh3_64(seen.encode()), has_own_rewards(config)
    for row in (example.conversation for example in examples):
        # The prompt counts by its tokens and pixels, so that its pictures may move.
        cells = {name: cell for name, cell in row.fields.items() if reads_columns and name not in row.prompt_columns}
        cells |= {name: row.fields.get(name) for name in objective.fields}
        boxes = row.annotation and (row.annotation.boxes, row.annotation.crowds)
        digest.update(ascii((row.is_answered, row.other_answers, boxes, _content(cells))).encode())
    return f"{len(examples)} rows, {digest.hexdigest()}"


def _pictures_in(image: PlacedImage) -> list[str]:
    return (
        list(map(remembered_digest, image.source.frames))
        if isinstance(image.source, FrameList)
        else [image.info.digest]
    )


def _questions_digest(example: Example) -> str:
    asked = [turn.text.split() for turn in example.conversation.turns if turn.role == "user"]
    return xxhash.xxh3_128_hexdigest(ascii(asked).encode())


def _content(cell: Any) -> Any:
    """Returns a cell in a form that prints alike in every process, which its own `repr` may not."""
    if cell is None or isinstance(cell, str | bytes | int | float):
        return cell
    if isinstance(cell, Mapping):
        return sorted(ascii((key, _content(value))) for key, value in cell.items())
    if isinstance(cell, Set):
        return sorted(ascii(_content(item)) for item in cell)
    if isinstance(cell, list | tuple):
        return [_content(item) for item in cell]
    if isinstance(cell, Image.Image | np.ndarray):
        array = np.asarray(cell)
        return (
            _content(array.tolist())
            if array.dtype == object
            else (array.shape, xxhash.xxh3_64_hexdigest(array.tobytes()))
        )
    return re.sub(r" at 0x\w+", "", repr(cell))
