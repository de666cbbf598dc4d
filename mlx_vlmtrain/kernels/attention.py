"""This module computes attention: `attend` for one batch, and `StackedAttention` for many sequences of unequal length.

`StackedAttention` needs only a few calls and no mask array. Sequences of similar length are stacked, each from its
first key, and a stack's queries cover the same places in all of them. What fills the gaps does no harm: a spare key
comes after every real query, and a spare query's result is dropped.

    keys     k k k k k k k k        k k k k k k . .
    queries        . . q q q              q q q . .
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from . import device
from .split import split

FEW_QUERIES = 8  # under a gradient, Metal sends this many or fewer to a kernel that then throws
WASTE = 2  # a stack may compute this many times the scores that its members would alone
SCORES_PER_CALL = 2**15  # it may compute this many more for each call that it saves


def plain_attend(q: mx.array, k: mx.array, v: mx.array, causal: bool = False) -> mx.array:
    k, v = (mx.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))  # several heads may share a key head
    scores = mx.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if causal:
        queries, keys = scores.shape[2:]
        scores = mx.where(mx.tri(queries, keys, keys - queries), scores, -mx.inf)
    return mx.einsum("bhqk,bkhd->bqhd", mx.softmax(scores, axis=-1), v)


def attend(q: mx.array, k: mx.array, v: mx.array, causal: bool = False, mask: mx.array | None = None) -> mx.array:
    """Returns attention over arrays of (batch, tokens, heads, dim).

    With `causal`, the queries belong to the last of the keys' tokens. Under a gradient, Metal does not fuse a call that
    has a `mask`, so keep that to a small block.
    """
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    _, heads, queries, dim = q.shape
    scale = dim**-0.5
    if mask is not None:
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
    elif queries <= FEW_QUERIES and not device.is_gradient_free():
        mixed = _few_queries(q, k, v, scale, causal)
    elif queries >= 256 and not causal and heads == k.shape[1] and device.prefers_numpy(q):
        mixed = _numpy_softmax(q * scale, k, v)
    else:
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal" if causal else None)
    return mixed.transpose(0, 2, 1, 3)


def _few_queries(q: mx.array, k: mx.array, v: mx.array, scale: float, causal: bool) -> mx.array:
    """Attends with plain matrix products, for the few queries on which Metal's fused gradient throws."""
    dtype = v.dtype
    # In float32, as the fused kernel is: Qwen2's scores are large, and 16 bits would round their differences away.
    q, k, v = (x.astype(mx.float32) for x in (q, k, v))
    batch, heads, queries, dim = q.shape
    key_heads, keys = k.shape[1:3]
    # The heads that share a key head are stacked as more queries, which spares copying the keys.
    scores = (q * scale).reshape(batch, key_heads, -1, dim) @ k.swapaxes(-1, -2)
    if causal:
        last_visible = mx.tile(mx.arange(keys - queries, keys), heads // key_heads)
        scores = mx.where(mx.arange(keys) <= last_visible[:, None], scores, -mx.inf)
    return (mx.softmax(scores, axis=-1) @ v).reshape(batch, heads, queries, -1).astype(dtype)


def _numpy_softmax(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Attends a head at a time with NumPy's exponential. On a CPU, MLX's would take most of a tower's time."""
    heads, count = [], q.shape[0] * q.shape[1]
    for queries, keys, values in zip(*(mx.split(x.flatten(0, 1), count) for x in (q, k, v))):  # views, not copies
        weights = queries @ keys.swapaxes(1, 2)
        view = np.array(weights, copy=False)
        view -= view.max(axis=-1, keepdims=True)
        np.exp(view, out=view)
        heads.append(weights @ values / mx.array(view.sum(axis=-1, keepdims=True)))
        mx.eval(heads[-1])
    return mx.concatenate(heads).reshape(*q.shape[:3], -1)


class Span(NamedTuple):
    """Locates one sequence's queries and keys within the flat arrays."""

    keys: np.ndarray  # indices into k and v, in order, up to the last query's own
    queries: np.ndarray  # indices into q. Each is in one span
    places: np.ndarray  # the index in `keys` of each query's own key


class Stack(NamedTuple):
    """Names the sequences that share one call, and the range of places that their queries cover."""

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
    """Groups sequences into stacks. Longest first, each joins the first stack that stays within the allowed waste."""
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
    """Computes causal attention for many spans. Its indices are worked out once a batch, for all layers."""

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
        """Takes and returns arrays of (tokens, heads, dim)."""
        queries = split(self._queries(q), self._query_sizes)
        keys, values = split(self._keys(k), self._key_sizes), split(self._keys(v), self._key_sizes)
        results = []
        for height, *inputs in zip(self._heights, queries, keys, values):
            q, k, v = (x.reshape(height, -1, *x.shape[1:]) for x in inputs)  # (sequences, tokens, heads, dim)
            results.append(attend(q, k, v, causal=True).flatten(0, 1))
        return self._results(mx.concatenate(results))


class _Gather:
    """Computes x[indices], with no copy where that is x itself, as it is for one long sequence."""

    def __init__(self, indices: list[int]) -> None:
        self._indices, self._in_order = mx.array(indices), indices == list(range(len(indices)))

    def __call__(self, x: mx.array) -> mx.array:
        return x if self._in_order and len(x) == len(self._indices) else x[self._indices]


def computed_sizes(queries: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of queries and of keys that sequences of these sizes have once they are stacked."""
    stacks = stacks_of(tuple((keys - queries).tolist()), tuple(keys.tolist()))
    sizes = np.array([(stack.end - stack.start, stack.end) for stack in stacks for _ in stack.members])
    return sizes[:, 0], sizes[:, 1]
