"""A column that says which split each row is in."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from .columns import listed, plain
from .source import Reading
from .splits import kind_of, split_in
from .values import is_blank

CERTAIN = ("split", "data_split", "dataset_split", "split_name")
_FLAGS = {"is_valid": "validation", "is_val": "validation", "is_validation": "validation", "is_test": "test"}
_FLAGS |= {"is_train": "train", "is_training": "train"}
# These count only if they hold nothing but the names of splits.
_POSSIBLE = ("set", "subset", "partition", "usage", "stage", "phase", "dataset", "data_set", "fold", "mode", "type")
NAMES = (*CERTAIN, *_FLAGS, *_POSSIBLE)


def row_splits(
    cells: Sequence[Mapping[str, Any] | None], data: str, reading: Reading
) -> tuple[str, list[str | None]] | None:
    """The column, and the split of each row. `cells` has a row's candidates, or None if it could not be parsed."""
    rows = [row for row in cells if row is not None]
    columns = sorted({name for row in rows for name in row}, key=lambda name: NAMES.index(plain(name)))
    for column in columns:
        splits = {text: _split(column, text) for text in {_text(row.get(column)) for row in rows}}
        names = set(splits.values())
        kinds = {kind_of(name or "") for name in names}
        if plain(column) not in CERTAIN and (None in kinds or "train" not in kinds or len(kinds) < 2):
            continue
        if kinds == {None} and reading.options.split not in names:  # such as `easy` and `hard`
            continue
        if None in names and len(names) > 1:
            cause = f"{data}: some rows have no {column!r}, and others have {listed(sorted(filter(None, names)))}"
            reading.unused_inputs.stop(column, cause, "give each row its split")
        strange = sorted(name for name in names if name and not kind_of(name))
        if strange and not reading.options.split:  # a slip such as `trian` would cost its rows
            cause = f"{data}: the {column!r} of some rows is {listed(strange)}, so they would be left out"
            reading.unused_inputs.stop(column, cause, "correct it, or give --split train if that is meant")
        if None not in names:
            return column, [None if row is None else splits[_text(row.get(column))] for row in cells]
    return None


def _text(cell: Any) -> str:
    return "" if is_blank(cell) else unicodedata.normalize("NFKC", str(cell)).strip()


def _split(column: str, text: str) -> str | None:
    if plain(column) in _FLAGS:
        marked = _FLAGS[plain(column)]
        is_set = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}.get(text.lower())
        return None if is_set is None else marked if is_set else "test" if marked == "train" else "train"
    if text.lower() == "restval":  # Karpathy's COCO splits train on it
        return "train"
    word = split_in(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text))
    return kind_of(word or "") or text or None
