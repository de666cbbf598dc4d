"""Finds the JSON schema or the closed set of classes that all of a run's answers keep to, for the adapter to record.

Answers are later held to it, so whatever the rows leave in doubt is left open.
"""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from jsonschema import Draft202012Validator

from ..adapters.adapter_file import AdapterMetadata
from ..data.tokens import references_of
from .splits import Splits

MOST_UNSEEN = 0.05  # of rows
DEEPEST = 8  # levels of a schema
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def answer_form(splits: Splits, own: AdapterMetadata, start: AdapterMetadata) -> dict[str, Any]:
    """Returns `choices` and `schema` for a run's metadata, which is `own` so far. It may `start` from an adapter."""
    rows = [example.conversation for example in splits.train]
    if not (own.question and own.objective.is_supervised) or any(row.annotation for row in rows):
        return {"choices": (), "schema": None}
    start = start if start.question == own.question else AdapterMetadata()
    answers = [references_of(row)[0] for row in rows]
    are_declared = all(part.is_classes for part in splits.parts)  # by folders, or in `review`
    is_closed = set(answers) == set(own.classes) and (are_declared or _are_all_seen([[text] for text in answers]))
    classes = dict.fromkeys([*own.classes, *start.classes, *start.choices] if is_closed else start.choices)
    has_choices = len(classes) > 1 and classes.keys() >= set(answers) and not own.answers_think
    schema = common_schema(answers)
    if schema and start.schema and all(map(Draft202012Validator(start.schema).is_valid, map(json.loads, answers))):
        schema = start.schema  # a few corrections need not show every field
    return {"choices": tuple(classes) if has_choices else (), "schema": schema}


def _are_all_seen(rows: Sequence[Collection[str]]) -> bool:
    """Tells whether a new row is unlikely to hold a class or a key that these lack.

    That chance is about the share of rows that hold one which no other has (Good, 1953).
    """
    counts = Counter(name for row in rows for name in row)
    return sum(any(counts[name] == 1 for name in row) for row in rows) <= MOST_UNSEEN * len(rows)


def common_schema(answers: Sequence[str]) -> dict[str, Any] | None:
    """Returns a schema that accepts all of these answers, if each is a JSON object."""
    try:
        values = [json.loads(answer, parse_constant=int) for answer in answers]  # int refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return None
    return _schema_of(values, DEEPEST) if values and all(isinstance(value, dict) for value in values) else None


def _schema_of(values: Sequence[Any], levels: int) -> dict[str, Any]:
    types = sorted({_TYPES.get(type(value), "null") for value in values}, reverse=True)
    if not levels or types in ([], ["null"]):  # nothing shows what it holds when it is filled in
        return {}
    schema: dict[str, Any] = {"type": types[0] if len(types) == 1 else types}
    if "array" in types:
        schema["items"] = _schema_of([item for own in values if isinstance(own, list) for item in own], levels - 1)
    objects = [value for value in values if isinstance(value, dict)]
    if keys := _fixed_keys(objects):
        schema["properties"] = {
            key: _schema_of([own[key] for own in objects if key in own], levels - 1) for key in keys
        }
        schema["required"] = [key for key in keys if all(key in own for own in objects)]
        schema["additionalProperties"] = False
    return schema


def _fixed_keys(objects: Sequence[dict[str, Any]]) -> list[str]:
    """Returns the keys in their one order. It returns none if the order varies, or if the keys are themselves data."""
    if not _are_all_seen(objects):
        return []
    order = TopologicalSorter[str]({key: () for own in objects for key in own})
    for earlier, later in dict.fromkeys(pair for own in objects for pair in pairwise(own)):
        order.add(later, earlier)
    try:
        return list(order.static_order())
    except CycleError:
        return []
