"""Holds the keys and values of the answers in progress. An answer's `seq_id` indexes every array's first axis.

mlx-lm's BatchKVCache appends at one position for all sequences, so it copies every key whenever an answer joins or
leaves. Here each sequence has its own length, and a new prompt is written over the one that finished.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from ..kernels.banded_attention import AttentionWindow
from ..models.layers.stream import Recurrence, Stream

GROWTH = 128  # the cache grows by this many tokens at a time


def capacity_for(tokens: int) -> int:
    return -(-tokens // GROWTH) * GROWTH


class BatchKVCache:
    def __init__(self) -> None:
        self.num_seqs, self.capacity = 0, 0
        self.attention: dict[int, list[mx.array]] = {}  # by layer: keys and values, (seqs, key heads, capacity, dim)
        self.recurrent: dict[int, list[mx.array]] = {}  # by layer: the parts of its state, (seqs, ...)

    def make_room(self, num_seqs: int, tokens: int) -> None:
        more_seqs, more_tokens = max(num_seqs - self.num_seqs, 0), max(capacity_for(tokens) - self.capacity, 0)
        if more_seqs or more_tokens:
            _rewrite(self.attention, lambda x: mx.pad(x, [(0, more_seqs), (0, 0), (0, more_tokens), (0, 0)]))
        if more_seqs:
            _rewrite(self.recurrent, lambda x: mx.pad(x, [(0, more_seqs), *[(0, 0)] * (x.ndim - 1)]))
        self.num_seqs += more_seqs
        self.capacity += more_tokens

    def keep(self, seq_ids: list[int]) -> None:
        """Drops the other sequences, so that a decode step computes nothing for them."""
        _rewrite(self.attention | self.recurrent, lambda x: x[mx.array(seq_ids, mx.int32)])
        self.num_seqs = len(seq_ids)

    def put_keys_and_values(self, layer: int, seq_id: int, pair: Sequence[mx.array]) -> None:
        """Writes a prompt's keys and values, which are each (tokens, key heads, dim)."""
        # Zeros cover what the last answer left: a mask does not hide a value that overflowed.
        padded = [mx.pad(x.swapaxes(0, 1), [(0, 0), (0, self.capacity - len(x)), (0, 0)]) for x in pair]
        self._put(self.attention, layer, seq_id, padded)

    def put_state(self, layer: int, seq_id: int, state: Sequence[mx.array]) -> None:
        self._put(self.recurrent, layer, seq_id, state)

    def _put(self, layers: dict[int, list[mx.array]], layer: int, seq_id: int, parts: Sequence[mx.array]) -> None:
        if layer not in layers:
            layers[layer] = [mx.zeros((self.num_seqs, *part.shape), part.dtype) for part in parts]
        for held, part in zip(layers[layer], parts):
            held[seq_id] = part


def _rewrite(layers: dict[int, list[mx.array]], change: Callable[[mx.array], mx.array]) -> None:
    for arrays in layers.values():
        arrays[:] = map(change, arrays)
        mx.eval(arrays)  # a layer at a time, so that the cache never exists twice


class DecodeStepStream(Stream):
    """Runs one decode step for all sequences in one call. Each has one slot, after `lengths[seq_id]` tokens."""

    def __init__(self, cache: BatchKVCache, lengths: np.ndarray) -> None:
        super().__init__(range(len(lengths) + 1), [None] * len(lengths), np.arange(len(lengths)))
        self._cache, self._longest = cache, int(lengths.max()) + 1
        ends = lengths.astype(np.int32).reshape(-1, 1, 1, 1)
        self._ends = mx.array(ends)
        self._lengths, self._windows = ends, dict[int | None, tuple[int, mx.array | None]]()

    def store_kv(self, layer: int, k: mx.array, v: mx.array) -> None:
        held = self._cache.attention[layer]
        # Nothing else refers to the old arrays, so MLX writes into them and copies nothing.
        held[:] = (mx.put_along_axis(old, self._ends, new[:, :, None], axis=2) for old, new in zip(held, (k, v)))

    def read(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, outputs_only: bool, window: AttentionWindow
    ) -> mx.array:
        start, mask = self._visible(window.size)
        keys, values = (x[:, :, start : self._longest] for x in self._cache.attention[layer])
        queries = q[:, :, None]  # (seqs, heads, 1, dim)
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=q.shape[-1] ** -0.5, mask=mask)
        return mixed.squeeze(2)

    def _visible(self, window: int | None) -> tuple[int, mx.array | None]:
        """Returns the first position that any sequence sees, and a mask. Metal fuses it with no gradient."""
        if window not in self._windows:
            firsts = np.maximum(self._lengths - (window or self._longest) + 1, 0)
            places = np.arange(firsts.min(), self._longest)
            visible: np.ndarray = (firsts <= places) & (places <= self._lengths)  # (seqs, 1, 1, places)
            self._windows[window] = int(places[0]), None if visible.all() else mx.array(visible)
        return self._windows[window]

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        state = self._cache.recurrent[layer]
        outputs, state[:] = recurrence(tuple(state), *(x[:, None] for x in inputs))  # sequences of one token
        return outputs.squeeze(1)
