"""Reads whatever answers some data has already, in all of its splits, for a person who will add the rest."""

from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

from ..data.conversation import BadRow, Conversation
from ..errors import NoAnswersError
from .collect import collect
from .discovery import find_splits
from .source import Purpose, ReadOptions
from .splits import split_kind, split_title


class ExistingAnswers(NamedTuple):
    rows: list[tuple[Conversation, str | None]]  # each with the kind of its split, if the data has splits
    bad: list[BadRow]  # without those that only lack an answer
    are_classes: bool


def read_existing_answers(data: Any, options: ReadOptions) -> ExistingAnswers:
    rows, bad, are_classes = [], [], False
    with find_splits(data, replace(options, purpose=Purpose.EVALUATE), validation=False) as (name, splits, search):
        for split, tables in splits.items():
            try:
                found = collect(split_title(name, split), tables(search), search)
            except NoAnswersError:
                continue
            are_classes = are_classes or found.is_classes
            for row, own in zip(found.results, found.splits or repeat(split)):
                if isinstance(row, Conversation):
                    rows.append((row, split_kind(own or "")))
                elif row.kind != "no answer":
                    bad.append(row)
    return ExistingAnswers(rows, bad, are_classes)
