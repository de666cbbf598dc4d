"""Data that comes in named parts, and which of them to read."""

import re
from collections.abc import Callable, Collection, Iterable

from ..errors import InputError
from .columns import listed
from .source import Reading, Table

# By name, each read only if it is chosen. Data without splits has the one name WHOLE.
Splits = dict[str, Callable[[Reading], Iterable[Table]]]
WHOLE = ""

# `datasets` takes "eval" for a test split, which would end the validation of such data.
_KINDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_EMPTY_WORDS = ("set", "data", "dataset", "split", "images", "imgs", "img", "labels", "annotations", "files", "obj")


def kind_of(name: str) -> str | None:
    return _KINDS.get(name.lower())


def split_in(stem: str) -> str | None:
    """The split that a file name such as `receipts_val` or `train-00000-of-00002` stands for."""
    shard = re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", stem)
    if shard:
        return None if shard[1] == "data" else shard[1]
    return next((word for word in re.split(r"[^a-z]+", stem.lower()) if word in _KINDS), None)


def split_folders(names: Collection[str]) -> dict[str, str]:
    """The split that each of some sibling folders stands for: `training_set` is one, and `train_station` is not."""
    found = {name: name for name in names if kind_of(name)}
    marked: dict[str, dict[str, str]] = {}  # by the rest of the name
    for name in set(names) - set(found):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z]|set$)", " ", name).lower())
        kind = next(filter(None, map(kind_of, words)), None)
        if kind:
            rest = " ".join(word for word in words if not kind_of(word) and word not in _EMPTY_WORDS)
            marked.setdefault(rest, {})[name] = kind
    for rest, kinds in marked.items():
        if not rest or len(set(kinds.values())) > 1:  # as `seg_train` beside `seg_test`
            found |= kinds
    return found


def first_of(kind: str, names: Collection[str]) -> str | None:
    return next((name for word in _KINDS if _KINDS[word] == kind for name in names if name.lower() == word), None)


def choose_splits(data: str, names: Collection[str], wanted: str | None, validation: bool) -> tuple[str, str | None]:
    """The split to read, and the one that validates it."""
    if list(names) == [WHOLE]:
        # --split describes --data, and need not apply to a plain file of validation rows.
        if wanted and not validation and kind_of(wanted) != "train":
            raise InputError(f"{data} has no splits, so none is named {wanted!r}. Fix: leave out --split.")
        return WHOLE, None
    held_out = first_of("validation", names)
    if wanted:
        chosen = wanted if wanted in names else first_of(kind_of(wanted) or "", names)
        if chosen is None:
            raise InputError(f"{data} has no split {wanted!r}. Fix: give --split one of {listed(names)}.")
    else:
        chosen = (held_out or first_of("test", names)) if validation else first_of("train", names)
        chosen = chosen or (next(iter(names)) if len(names) == 1 else None)
        if chosen is None:
            purpose = "validation or test" if validation else "train"
            raise InputError(f"{data} has no {purpose} split. Fix: give --split one of {listed(names)}.")
    return chosen, None if validation or chosen == held_out else held_out
