"""Recognises splits in the names of files and folders or in a column, and chooses which of them to read."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError
from .columns import listed, plain
from .source import Reading, Table
from .values import is_blank

# Each split has a function that reads it, which is called only if it is chosen.
# Data without splits has the one name WHOLE.
Splits = dict[str, Callable[[Reading], Iterable[Table]]]
WHOLE = ""

# `datasets` takes "eval" for a test split, which would end the validation of such data.
_KINDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_EMPTY_WORDS = ("set", "data", "dataset", "split", "images", "imgs", "img", "labels", "annotations", "files", "obj")
SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "split_name")
_FLAGS = {"is_valid": "validation", "is_val": "validation", "is_validation": "validation", "is_test": "test"}
_FLAGS |= {"is_train": "train", "is_training": "train"}
# These count only if they hold nothing but the names of splits.
_VAGUE_COLUMNS = (
    "set",
    "subset",
    "partition",
    "usage",
    "stage",
    "phase",
    "dataset",
    "data_set",
    "fold",
    "mode",
    "type",
)
POSSIBLE_SPLIT_COLUMNS = (*SPLIT_COLUMNS, *_FLAGS, *_VAGUE_COLUMNS)


def split_kind(name: str) -> str | None:
    """Returns "train", "validation" or "test" for any usual name of such a split, and otherwise None."""
    return _KINDS.get(name.lower())


def split_in(stem: str) -> str | None:
    """Returns the split that a file name such as `receipts_val` or `train-00000-of-00002` stands for."""
    shard = re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", stem)
    if shard:
        return None if shard[1] == "data" else shard[1]
    return next((word for word in re.split(r"[^a-z]+", stem.lower()) if word in _KINDS), None)


def split_folders(names: Collection[str]) -> dict[str, str]:
    """Returns the split that each of some sibling folders stands for. `training_set` is one, `train_station` is not."""
    found = {name: name for name in names if split_kind(name)}
    marked: dict[str, dict[str, str]] = {}  # by the rest of the name
    for name in set(names) - set(found):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z]|set$)", " ", name).lower())
        kind = next(filter(None, map(split_kind, words)), None)
        if kind:
            rest = " ".join(word for word in words if not split_kind(word) and word not in _EMPTY_WORDS)
            marked.setdefault(rest, {})[name] = kind
    for rest, kinds in marked.items():
        if not rest or len(set(kinds.values())) > 1:  # as `seg_train` beside `seg_test`
            found |= kinds
    return found


def split_title(name: str, split: str) -> str:
    return name if split == WHOLE else f"{name} ({split})"


def first_of(kind: str, names: Collection[str]) -> str | None:
    return next((name for word in _KINDS if _KINDS[word] == kind for name in names if name.lower() == word), None)


def choose_splits(data: str, names: Collection[str], wanted: str | None, validation: bool) -> tuple[str, str | None]:
    """Returns the split to read, and the one that validates it."""
    if list(names) == [WHOLE]:
        # --split describes --data, and need not apply to a plain file of validation rows.
        if wanted and not validation and split_kind(wanted) != "train":
            raise InputError(f"{data} has no splits, so none is named {wanted!r}. Fix: leave out --split.")
        return WHOLE, None
    held_out = first_of("validation", names)
    if wanted:
        chosen = wanted if wanted in names else first_of(split_kind(wanted) or "", names)
        if chosen is None:
            raise InputError(f"{data} has no split {wanted!r}. Fix: give --split one of {listed(names)}.")
    else:
        chosen = (held_out or first_of("test", names)) if validation else first_of("train", names)
        chosen = chosen or (next(iter(names)) if len(names) == 1 else None)
        if chosen is None:
            purpose = "validation or test" if validation else "train"
            raise InputError(f"{data} has no {purpose} split. Fix: give --split one of {listed(names)}.")
    return chosen, None if validation or chosen == held_out else held_out


def row_splits(
    cells: Sequence[Mapping[str, Any] | None], data: str, reading: Reading
) -> tuple[str, list[str | None]] | None:
    """Returns the column that gives the splits, and each row's split, or None if no column does.

    `cells` has each row's cells in the possible columns, or None for a row that could not be parsed.
    """
    rows = [row for row in cells if row is not None]
    columns = sorted({name for row in rows for name in row}, key=lambda name: POSSIBLE_SPLIT_COLUMNS.index(plain(name)))
    for column in columns:
        splits = {text: _split(column, text) for text in {_text(row.get(column)) for row in rows}}
        names = set(splits.values())
        kinds = {split_kind(name or "") for name in names}
        if plain(column) not in SPLIT_COLUMNS and (None in kinds or "train" not in kinds or len(kinds) < 2):
            continue
        if kinds == {None} and reading.options.split not in names:  # such as `easy` and `hard`
            continue
        if None in names and len(names) > 1:
            cause = f"{data}: some rows have no {column!r}, and others have {listed(sorted(filter(None, names)))}"
            reading.unused_inputs.stop(column, cause, "give each row its split")
        strange = sorted(name for name in names if name and not split_kind(name))
        if strange and not reading.options.split:  # a slip such as `trian` would cost its rows
            cause = f"{data}: the {column!r} of some rows is {listed(strange)}, so they would be left out"
            reading.unused_inputs.stop(column, cause, "correct it, or give --split train if that is meant")
        if None not in names:
            return column, [None if row is None else splits[_text(row.get(column))] for row in cells]
    return None


def split_named(text: str) -> str | None:
    """Returns the split that a cell of a `split` column names."""
    return _split("split", _text(text))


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
    return split_kind(word or "") or text or None
