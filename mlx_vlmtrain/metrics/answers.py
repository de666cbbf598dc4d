"""Scores text and JSON answers. A score is a part and a whole, so that totals are ratios of sums."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from ..errors import InputError
from .intervals import interval, ratio

Ratio = tuple[float, float]  # (part, whole)
Metric = Callable[[str, Sequence[str]], float]  # (answer, references) -> score

FIELD = "field:"
ANLS_THRESHOLD = 0.5
LONG_ANSWER = 60  # characters; a longer answer seldom matches exactly, however good it is
RESERVED = (
    *("exact_match", "json_valid", "empty_accuracy", "loss", "anls", "cer", "field_accuracy"),
    *("fields", "field_intervals", "intervals", "rows"),
)
FENCED = re.compile(r"\A```\w*(.*)```\Z", re.DOTALL)


def score_answer(
    answer: str, references: Sequence[str], custom: Mapping[str, Metric], by_field: bool = True
) -> dict[str, Ratio]:
    """Returns an answer's exact match, ANLS and CER, its JSON scores if a reference is JSON, and the user's own.

    Each built-in metric takes the reference that the answer does best against.
    """
    answer, references = composed(answer.strip()), [composed(reference.strip()) for reference in references]
    edits = [(Levenshtein.distance(answer, reference), max(len(reference), 1)) for reference in references]
    similarity = max(Levenshtein.normalized_similarity(answer, text, processor=folded) for text in references)
    scores: dict[str, Ratio] = {
        "exact_match": (answer in references, 1),
        "anls": (similarity if similarity > ANLS_THRESHOLD else 0, 1),
        "cer": min(edits, key=lambda edit: edit[0] / edit[1]),
    }
    expected = [fields for fields in map(json_fields, references) if fields is not None] if by_field else []
    if expected:
        given = json_fields(answer)
        verdicts = [{name: (given or {}).get(name) == value for name, value in fields.items()} for fields in expected]
        best = max(verdicts, key=lambda verdict: sum(verdict.values()) / len(verdict))
        scores["exact_match"] = (given in expected or answer in references, 1)
        scores["json_valid"] = (given is not None, 1)
        scores["field_accuracy"] = (sum(best.values()), len(best))
        scores |= {FIELD + name: (right, 1) for name, right in best.items()}
    return scores | {name: (_number(name, metric(answer, references)), 1) for name, metric in custom.items()}


def main_metric(references: Sequence[str], has_boxes: bool) -> str:
    """Names the metric that says most about answers like these."""
    if has_boxes:
        return "f1"
    if 2 * sum(json_fields(text) is not None for text in references) >= len(references):
        return "field_accuracy"
    return "cer" if median(map(len, references)) > LONG_ANSWER else "exact_match"


def check_names(custom: Mapping[str, Metric]) -> None:
    if not isinstance(custom, Mapping) or not all(isinstance(name, str) and callable(custom[name]) for name in custom):
        raise InputError("metrics must map names to functions, such as {'short': lambda answer, references: ...}.")
    for name in custom:
        if name in RESERVED or name.startswith(FIELD):
            raise InputError(f"The name {name!r} in metrics belongs to a built-in score. Choose another.")


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"The metric {name!r} returned {value!r}. Make it return a number for every row.") from None


def total(rows: Sequence[Mapping[str, Ratio]], groups: Sequence[Sequence[int]] = ()) -> dict[str, Any]:
    """Adds up each metric over the rows that have it, with 95% intervals under `intervals`.

    `groups` lists the indices of rows that share a picture. By default, none do.
    """
    result: dict[str, Any] = {}
    fields, field_intervals, intervals, groups = {}, {}, {}, groups or [[index] for index in range(len(rows))]
    for name in dict.fromkeys(name for row in rows for name in row):
        parts, wholes = summed({index: row[name] for index, row in enumerate(rows) if name in row}, groups).T
        if name.startswith(FIELD):
            path = name.removeprefix(FIELD)
            fields[path], field_intervals[path] = ratio(parts, wholes), interval(parts, wholes)
        else:
            result[name], intervals[name] = ratio(parts, wholes), interval(parts, wholes, is_bounded=name != "loss")
    result |= {"fields": fields, "field_intervals": field_intervals} if fields else {}
    return result | {"intervals": intervals, "rows": len(rows)}


def summed(ratios: Mapping[int, Ratio], groups: Sequence[Sequence[int]]) -> np.ndarray:
    """Adds up the parts and the wholes in each group, as a (groups, 2) array. A group with no ratio is left out."""
    by_group = ([ratios[index] for index in group if index in ratios] for group in groups)
    return np.array([[sum(column) for column in zip(*rows)] for rows in by_group if rows], float)


def folded(text: str) -> str:
    """Normalizes case, accents' encoding and whitespace, for comparing texts."""
    return " ".join(composed(text.casefold()).split())


def composed(text: str) -> str:
    """Normalizes to NFC, since an é may be one character or two, and a reader cannot tell which."""
    return unicodedata.normalize("NFC", text)


def json_fields(text: str) -> dict[str, str] | None:
    """Returns the leaves of a JSON object or array by their paths, or None for any other text."""
    try:
        value = json.loads(FENCED.sub(r"\1", text), parse_constant=int)  # int refuses NaN, as JSON does
        return dict(_leaves(value, "")) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    else:  # as text, or Python would take true for 1
        plain = int(value) if isinstance(value, float) and value.is_integer() else value
        yield composed(path), json.dumps(composed(plain) if isinstance(plain, str) else plain)
