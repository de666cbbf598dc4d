"""Decides what happens to a column, a key or a file that the input holds and that training does not use.

Bookkeeping, such as an id or a licence, passes in silence. What would change the result stops the run. Anything else
is named in a warning. `--ignore` settles each of them.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Literal

from .errors import InputError
from .system.console import counted

Kind = Literal["column", "key", "sheet", "file", "model file"]
SHOWN, SHOWN_COLUMNS = 5, 40  # how many names of each kind a warning shows

# All are matched against a whole name in lower case, with _ for spaces and hyphens.
_BOOKKEEPING: dict[Kind, str] = {
    "column": (
        r"(\w*_)?(u?u?id|idx|index|hash|md5|sha\d*|version)|unnamed:_\d+|__\w+__|licen[cs]e\w*|copyright|author|origin"
        r"|(data_?)?source\w*|dataset(_name)?|url|annotator|(created|updated)_(at|by)|date_captured|timestamp|lead_time"
        r"|(image_|original_)?(width|height)"
    ),
    "key": r"id|index|source|timestamp|created_at|annotations|cache_control|detail|refusal|eot|ipython|mime_?type",
    "sheet": r"readme|licen[cs]e",
    "file": (
        r"(readme|licen[cs]e|notice|citation|changelog|copying)([._].*)?|thumbs\.db|desktop\.ini|.*\.cache"
        r"|.*\.(py|ipynb|sh|md|html|log|toml|lock)|sample_?submission.*|dataset_(dict|infos?|meta|metadata)\.json"
        r"|(config|notes|state|\d+_stats)\.json|_info\.json"
    ),
    "model file": r"(optimizer|scheduler|scaler|rng_state|training_args|trainer_state|pytorch_model|\d+_adapters)\W?.*",
}
# These names are needed. Each has what would be lost without it, and how to keep it.
_NEEDED: dict[Kind, dict[str, tuple[str, str]]] = {
    "column": {
        r"hint|context|passage|paragraph": (
            "may be needed to answer, and the model would not see it",
            "show it after the question with --columns input={name}",
        ),
        r"(sample|loss)_(weights?|scale|mask)": (
            "weighs rows, and all rows would weigh the same",
            "give each group of rows as a source with its own weight",
        ),
    },
    "key": {
        r"loss(_scale|_weight)?|train(_detail|ing_detail)?|weight": (
            "trains part of a message, or weighs it, and all of it would be trained alike",
            'make each such part a message, with "weight": 0 or 1',
        ),
        r"bbox|box|crop|region": ("picks a part of an image, and the whole would be shown", "crop the image itself"),
    },
}


class UnusedInputs:
    """This gathers the unused names and the remarks about one input, and gives them as warnings."""

    def __init__(self, ignored: Sequence[str] = ()) -> None:
        self._patterns = [_plain(pattern) for pattern in ignored]
        self._named: dict[Kind, dict[str, None]] = {}
        self._remarks: dict[str, str] = {}

    def is_ignored(self, name: str) -> bool:
        """Returns whether --ignore covers the name. A path is ignored by its own name or by any folder's."""
        if not self._patterns:
            return False
        parts = PurePath(_plain(name)).parts
        forms = [_plain(name), *parts, *("/".join(parts[:depth]) for depth in range(2, len(parts)))]
        return any(form == pattern or fnmatchcase(form, pattern) for form in forms for pattern in self._patterns)

    def add(self, kind: Kind, name: str, where: object, is_rewarded: bool = False) -> None:
        """Records a name that holds something and is not used, unless by reward functions. Raises if it is needed."""
        if name in self._named.get(kind, ()) or self.is_ignored(name) or is_bookkeeping(kind, name):
            return
        for pattern, (loss, fix) in _NEEDED.get(kind, {}).items():
            if re.fullmatch(pattern, _plain(name)):
                cause, fix = f"{where}: the {kind} {name!r} {loss}", fix.format(name=name)
                if is_rewarded:
                    self.remark(f"{cause}. Only the reward functions get it. If that is not meant, {fix}.")
                else:
                    self.stop(name, cause, fix)
        if not is_rewarded:
            self._named.setdefault(kind, {})[name] = None

    def stop(self, name: str, cause: str, fix: str) -> None:
        """Raises for something that is needed and would be left out, unless the user has said to do without it."""
        if not self.is_ignored(name):
            word = name if re.fullmatch(r"[\w./-]+", name) else repr(name)
            raise InputError(f"{cause}. Fix: {fix}, or do without it with --ignore {word}.")

    def remark(self, text: str, topic: str | None = None) -> None:
        """Records a warning about something that is used in part, or in one of two ways. Each `topic` gets only one."""
        self._remarks.setdefault(topic or text, text)

    def warnings(self) -> list[str]:
        lists = []
        for kind, names in self._named.items():
            most = SHOWN_COLUMNS if kind == "column" else SHOWN
            shown = ", ".join(repr(name[-60:]) for name in list(names)[:most])
            lists.append(f"{counted(len(names), kind)} ({shown}{', ...' if len(names) > most else ''})")
        unused = [f"Not used: {'; '.join(lists)}. --ignore NAME says that this is meant."] if lists else []
        return [*unused, *self._remarks.values()]


def is_bookkeeping(kind: Kind, name: str) -> bool:
    own_name = PurePath(name).name if kind.endswith("file") else name
    return re.fullmatch(_BOOKKEEPING[kind], _plain(own_name)) is not None


def first_few(names: Sequence[object]) -> str:
    """Lists the first few, and counts the rest."""
    return ", ".join(map(str, names[:SHOWN])) + (f" and {len(names) - SHOWN:,} more" if names[SHOWN:] else "")


def _plain(name: str) -> str:
    return re.sub(r"[\s-]", "_", name.strip().rstrip("/")).casefold()
