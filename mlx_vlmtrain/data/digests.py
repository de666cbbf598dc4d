"""What tells one run's rows from another's."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from ..config import SAMPLING_ALGORITHMS, TrainConfig, has_own_rewards
from .example import Example, examples_digest


def data_digest(examples: Sequence[Example], config: TrainConfig) -> str:
    """Of all that a run learns from. Rewards read more of a row than the model sees."""
    seen = examples_digest(examples)
    if config.algorithm not in SAMPLING_ALGORITHMS:
        return seen
    digest, reads_columns = xxhash.xxh3_64(seen.encode()), has_own_rewards(config)
    for row in (example.conversation for example in examples):
        # The prompt counts by its tokens and pixels, so that its pictures may move.
        cells = {name: cell for name, cell in row.fields.items() if reads_columns and name not in row.prompt_columns}
        boxes = row.annotation and (row.annotation.boxes, row.annotation.crowds)
        digest.update(ascii((row.is_answered, row.other_answers, boxes, _content(cells))).encode())
    return f"{len(examples)} rows, {digest.hexdigest()}"


def _content(cell: Any) -> Any:
    """The same in every process, as a cell's `repr` need not be."""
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
