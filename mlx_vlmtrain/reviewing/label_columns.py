"""Finds which columns of a labels file are the picture, the question and the answer, in a file of the user's too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..ingest.columns import Columns, listed, plain
from ..ingest.values import joined_answer
from .items import NO_BOXES

OURS = ("images", "question", "answer", "split", "original")
_ROLES = {"image": "images", "question": "question", "answer": "answer"}


class LabelColumns(NamedTuple):
    names: dict[str, str]  # what each title that changes is called here
    joined: Sequence[str] = ()  # the columns that make the answer, if no one column has it

    def renamed(self, row: Mapping[str, str]) -> dict[str, str]:
        cells = {self.names.get(title, title): cell for title, cell in row.items()}
        if "answer" not in cells:
            cells["answer"] = joined_answer({name: row[name] for name in self.joined})
        return {"original": ""} | cells


def label_columns(
    rows: Sequence[Mapping[str, str]], path: Path, is_ours: bool, chosen: Mapping[str, str], fields: Sequence[str]
) -> LabelColumns:
    """`chosen` is --columns, and `fields` are the schema's. A user's column whose name is needed gets another."""
    titles = list(rows[0])
    columns, names = Columns(titles, {}, {} if is_ours else chosen), {t: plain(t) for t in titles if plain(t) in OURS}
    if not is_ours:
        if columns.called("confidence", "checked", "suspicion"):
            raise InputError(f"{path} may hold a model's guesses. Give it as --data, and another file as --labels.")
        if columns.candidates("boxes"):
            raise InputError(f"{path} has boxes, and {NO_BOXES}")
        needed = [_ROLES[role] for role in columns.chosen if role in _ROLES]
        in_the_way = [*columns.called(*needed), *(t for t in columns.called("original") if any(row[t] for row in rows))]
        names |= {title: f"{title} (yours)" for title in in_the_way}
    joined: Sequence[str] = ()
    for role, name in _ROLES.items():
        if name in names.values():
            continue
        found = columns.candidates(role)
        if role == "answer" and role in columns.chosen and len(found) > 1:
            joined = found
        elif role == "answer" and role not in columns.chosen and fields and set(fields) <= set(titles):
            joined = fields
        elif len(found) == 1:
            names[found[0]] = name
        elif found or role == "image" or (role == "answer" and len(titles) > 1):
            fix = f"Name it with --columns {role}=NAME, or give another --labels."
            raise InputError(f"{path} has no one column for the {role} among {listed(titles)}. {fix}")
    return LabelColumns(names, joined)
