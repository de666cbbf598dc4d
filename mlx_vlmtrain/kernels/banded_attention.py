"""This module computes attention in which a query sees a sliding window, or also the rest of its own picture.

One mask over the whole sequence could express both, but under a gradient Metal fuses no call that has a mask array, and
keeps every score. So the queries are sorted by what they see:

    text within the first window    causal, stacked with other sequences  fused
    a picture that sees all before  no mask, up to the picture's end      fused
    the rest, a block at a time     a mask of the block and its window    checkpointed

Heads that are too wide for the fused kernel go a block at a time as well.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from . import device
from .attention import Span, StackedAttention, attend
from .checkpointing import checkpointed_call
from .split import split

BLOCK = 256  # queries
WIDEST_FUSED_HEAD = 256


@dataclass(frozen=True)
class AttentionWindow:
    """Says which keys a layer's queries see."""

    size: int | None = None  # a query sees this many tokens, itself among them
    two_way: bool = False  # a picture's tokens also see its later ones
    is_fused: bool = True  # Metal has a kernel for the gradient at this width of head


CAUSAL = AttentionWindow()


class Band(NamedTuple):
    """Adds to a `Span` the first and the last key that each of its queries sees."""

    span: Span
    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of(cls, span: Span, ahead: np.ndarray, window: AttentionWindow) -> "Band":
        """Applies a window to a span. `ahead` counts, for each query, the later tokens of its picture."""
        first = np.maximum(span.places - window.size + 1, 0) if window.size else np.zeros_like(span.places)
        return cls(span, first, span.places + ahead * window.two_way)


class _Piece(NamedTuple):
    """Holds the queries and keys of one attention call: a whole picture, or a block of other queries."""

    queries: np.ndarray
    keys: np.ndarray
    visible: np.ndarray | None  # (queries, keys); None if all are, or if it is causal
    is_causal: bool = False

    @property
    def shape(self) -> Hashable:
        """Returns a value that is equal for pieces that can share a call."""
        return len(self.queries), len(self.keys), self.is_causal, self.visible is not None and self.visible.tobytes()


def is_plain(bands: Sequence[Band], window: AttentionWindow) -> bool:
    """Returns whether ordinary causal attention gives these bands all that they see."""
    return window.is_fused and not any(band.first.any() or (band.last > band.span.places).any() for band in bands)


def banded_values(window: AttentionWindow, heads: int, queries: np.ndarray, keys: np.ndarray) -> tuple[float, float]:
    """Returns what `device.attention_values` does, for a windowed layer.

    A block's scores are never kept, but those of all the blocks of a layer exist together in the backward pass.
    """
    first_window = (window.size or int(keys.max())) * window.is_fused
    fused = np.clip(first_window - (keys - queries), 0, queries)  # the queries within the first window
    kept, passing = device.attention_values(heads, fused, np.minimum(keys, first_window))
    seen = np.minimum(keys, window.size + BLOCK) if window.size else keys
    return kept, passing + 4 * heads * float((queries - fused) @ seen)


def plain_attend_bands(bands: Sequence[Band], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    result = mx.zeros_like(q)
    for span, firsts, lasts in bands:
        for query, first, last in zip(span.queries.tolist(), firsts, lasts):
            seen = mx.array(span.keys[first : last + 1])
            result[query] = attend(q[query][None, None], k[seen][None], v[seen][None])[0, 0]
    return result


class BandedAttention:
    """Computes attention for many bands. Its indices are worked out once a batch, for all layers with one window."""

    def __init__(self, bands: Sequence[Band], window: AttentionWindow) -> None:
        spans: list[Span] = []
        order: list[int] = []  # the queries, as they are computed
        alike: dict[Hashable, list[_Piece]] = {}
        for band in bands:
            keys, queries, places = band.span
            is_causal = (band.first == 0) & (band.last == places) & window.is_fused
            if is_causal.any():
                own = places[is_causal]
                spans.append(Span(keys[: own[-1] + 1], len(order) + np.arange(len(own)), own))
                order += queries[is_causal].tolist()
            for piece in _pieces(band, np.flatnonzero(~is_causal)):
                alike.setdefault(piece.shape, []).append(piece)
        self._stacked, self._is_fused = StackedAttention(spans) if spans else None, window.is_fused
        self._calls = [(len(pieces), pieces[0]) for pieces in alike.values()]
        self._query_sizes = [len(order)] * bool(spans) + [count * len(one.queries) for count, one in self._calls]
        self._key_sizes = [count * len(one.keys) for count, one in self._calls]
        pieces = [piece for group in alike.values() for piece in group]
        order += [query for piece in pieces for query in piece.queries.tolist()]
        self._order, self._places = mx.array(order), mx.array(np.argsort(order))
        self._keys = mx.array(np.concatenate([piece.keys for piece in pieces]))
        self._masks = [None if one.visible is None else mx.array(one.visible) for _, one in self._calls]

    def __call__(self, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        """Takes and returns arrays of (tokens, heads, dim)."""
        queries = split(q[self._order], self._query_sizes)
        results = [self._stacked(queries.pop(0), k, v)] if self._stacked else []
        keys, values = split(k[self._keys], self._key_sizes), split(v[self._keys], self._key_sizes)
        for (count, piece), mask, *inputs in zip(self._calls, self._masks, queries, keys, values):
            stacked = [x.reshape(count, -1, *x.shape[1:]) for x in inputs]  # (pieces, tokens, heads, dim)
            call = partial(attend, causal=piece.is_causal, mask=mask)
            keeps_scores = mask is not None or not self._is_fused
            mixed = checkpointed_call(call, stacked) if keeps_scores and device.expects_backward() else call(*stacked)
            results.append(mixed.flatten(0, 1))
        return mx.concatenate(results)[self._places]


def _pieces(band: Band, chosen: np.ndarray) -> Iterator[_Piece]:
    """Splits the `chosen` queries of a band into whole pictures, which need no mask, and blocks of the rest."""
    keys, queries, places = band.span
    whole_picture = (band.first == 0) & (band.last > places)
    whole_picture |= (band.first == 0) & np.isin(band.last, band.last[whole_picture])  # with its last token
    kinds = np.where(whole_picture, band.last, -1)[chosen]
    breaks = np.flatnonzero((np.diff(kinds) != 0) | (np.diff(places[chosen]) != 1)) + 1
    for run in filter(len, np.split(chosen, breaks)):
        for block in [run] if whole_picture[run[0]] else np.split(run, range(BLOCK, len(run), BLOCK)):
            first, last = band.first[block, None], band.last[block, None]
            seen = np.arange(first.min(), last.max() + 1)
            visible = (first <= seen) & (seen <= last)
            is_causal = not first.any() and (last[:, 0] == places[block]).all()
            yield _Piece(queries[block], keys[seen], None if is_causal or visible.all() else visible, bool(is_causal))
