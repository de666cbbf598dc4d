"""Gives each field of a JSON answer the log-probabilities of its own tokens, so that it has its own confidence."""

import json
import re
from collections.abc import Sequence

import numpy as np

from .answers import composed, json_fields

_JSON_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\{\s*\}|\[\s*\]|[{}\[\],]|[^\s{}\[\],:"`]+')


def field_spans(answer: str) -> dict[str, tuple[int, int]]:
    """Returns where the value of each of `json_fields` starts and ends in the text."""
    if not json_fields(answer):
        return {}
    spans = {}
    path: list[str | int | None] = []  # a key or an index for each level. It is None while a key is awaited
    for token in _JSON_TOKEN.finditer(answer):
        text = token[0]
        if text in ("{", "["):
            path.append(None if text == "{" else 0)
        elif text in ("}", "]"):
            path.pop()
        elif not path:  # the name of a fence's language
            continue
        elif text == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path[-1] is None:
            path[-1] = json.loads(text)
        else:
            spans[composed(".".join(map(str, path)))] = token.span()
    return spans


def by_field(answer: str, pieces: Sequence[str], log_probabilities: Sequence[float]) -> dict[str, np.ndarray]:
    """Returns the log-probabilities of the tokens that spell each field's value, and of the token that ends it.

    `pieces` has the text that each token adds, and ends with the answer. It is empty for part of a character.
    """
    pieces = pieces[: len(log_probabilities)]
    offset = "".join(pieces).rfind(answer)
    lengths = np.array([len(piece) for piece in pieces], int)
    starts = lengths.cumsum() - lengths - offset
    ends, values = starts + lengths.clip(1), np.array(log_probabilities[: len(pieces)], float)
    spans = field_spans(answer) if offset >= 0 else {}
    return {name: values[(ends > start) & (starts <= end)] for name, (start, end) in spans.items()}
