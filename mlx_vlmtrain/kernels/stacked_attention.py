"""Causal attention for many sequences in a few calls, with no mask array.

Sequences of similar length are stacked, each from its first key. A stack's queries cover the same places in all of
them. What fills the gaps does no harm: a spare key comes after every real query, and a spare query's result is dropped.

    keys     k k k k k k k k        k k k k k k . .
    queries        . . q q q              q q q . .
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .attention import FEW_QUERIES, attend, plain_attend
from .split import split

WASTE = 2  # a stack may compute this many times the scores that its members would alone,
SCORES_PER_CALL = 2**15  # and this many more for each call that it saves


class Span(NamedTuple):
    """One sequence's part in attention."""

    keys: np.ndarray  # indices into k and v, in order, up to the last query's own
    queries: np.ndarray  # indices into q. Each is in one span
    places: np.ndarray  # of each query's own key, in `keys`


class Stack(NamedTuple):
    members: tuple[int, ...]
    start: int  # the place of its first query
    end: int  # its number of keys

    @property
    def scores(self) -> int:
        return len(self.members) * (self.end - self.start) * self.end

    def joined(self, other: "Stack") -> "Stack":
        return Stack(self.members + other.members, min(self.start, other.start), max(self.end, other.end))


@lru_cache(maxsize=4)  # the memory prediction asks again for each layer
def stacks_of(starts: tuple[int, ...], ends: tuple[int, ...]) -> list[Stack]:
    """Longest first, each sequence joins the first stack that it leaves within the allowed waste."""
    # Spare queries also keep a short span from the kernel that throws under a gradient.
    alone = [Stack((i,), start, max(end, start + FEW_QUERIES + 1)) for i, (start, end) in enumerate(zip(starts, ends))]
    allowed = np.array([WASTE * stack.scores + SCORES_PER_CALL for stack in alone])
    stacks: list[Stack] = []
    for new in sorted(alone, key=lambda stack: -stack.end):
        for index, stack in enumerate(stacks):
            both = stack.joined(new)
            if both.scores <= allowed[list(both.members)].sum() - SCORES_PER_CALL:
                stacks[index] = both
                break
        else:
            stacks.append(new)
    return stacks


def plain_attend_spans(spans: Sequence[Span], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    result = mx.zeros_like(q)
    for span in spans:
        for query, place in zip(span.queries.tolist(), span.places.tolist()):
            seen = mx.array(span.keys[: place + 1])
            result[query] = plain_attend(q[query][None, None], k[seen][None], v[seen][None])[0, 0]
    return result


class StackedAttention:
    """Its indices are worked out once a batch, and serve every layer."""

    def __init__(self, spans: Sequence[Span]) -> None:
        stacks = stacks_of(tuple(int(span.places[0]) for span in spans), tuple(len(span.keys) for span in spans))
        self._heights = [len(stack.members) for stack in stacks]
        self._query_sizes = [len(stack.members) * (stack.end - stack.start) for stack in stacks]
        self._key_sizes = [len(stack.members) * stack.end for stack in stacks]
        queries: list[int] = []
        keys: list[int] = []
        results = np.empty(sum(len(span.queries) for span in spans), int)  # where each query lies once stacked
        for stack in stacks:
            for span in (spans[member] for member in stack.members):
                # Gaps repeat the sequence's own tokens, so that not even an overflow can cross to another.
                padded = np.resize(span.queries, stack.end - stack.start)
                padded[span.places - stack.start] = span.queries
                results[span.queries] = len(queries) + span.places - stack.start
                queries += padded.tolist()
                keys += np.resize(span.keys, stack.end).tolist()
        self._queries, self._keys, self._results = _Gather(queries), _Gather(keys), _Gather(results.tolist())

    def __call__(self, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        """All are (tokens, heads, dim)."""
        queries = split(self._queries(q), self._query_sizes)
        keys, values = split(self._keys(k), self._key_sizes), split(self._keys(v), self._key_sizes)
        results = []
        for height, *inputs in zip(self._heights, queries, keys, values):
            q, k, v = (x.reshape(height, -1, *x.shape[1:]) for x in inputs)  # (sequences, tokens, heads, dim)
            results.append(attend(q, k, v, causal=True).flatten(0, 1))
        return self._results(mx.concatenate(results))


class _Gather:
    """x[indices], with no copy where that is x, as it is for one long sequence."""

    def __init__(self, indices: list[int]) -> None:
        self._indices, self._in_order = mx.array(indices), indices == list(range(len(indices)))

    def __call__(self, x: mx.array) -> mx.array:
        return x if self._in_order and len(x) == len(self._indices) else x[self._indices]


def computed_sizes(queries: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of queries and of keys that sequences of these sizes have once they are stacked."""
    stacks = stacks_of(tuple((keys - queries).tolist()), tuple(keys.tolist()))
    sizes = np.array([(stack.end - stack.start, stack.end) for stack in stacks for _ in stack.members])
    return sizes[:, 0], sizes[:, 1]
