"""What the decoder remembers of the answers in progress. Each has a *lane*: one index on every array's first axis.

mlx-lm's BatchKVCache appends at one index for all lanes, so it copies every key whenever an answer joins or leaves.
Here each lane has its own length, and a new prompt is written over the one that finished.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from ..kernels.banded_attention import AttentionWindow
from ..models.layers.stream import Recurrence, Stream

GROWTH = 128  # tokens


def capacity_for(tokens: int) -> int:
    return -(-tokens // GROWTH) * GROWTH


class BatchKVCache:
    def __init__(self) -> None:
        self.lanes, self.capacity = 0, 0
        self.attention: dict[int, list[mx.array]] = {}  # by layer: keys and values, (lanes, key heads, capacity, dim)
        self.recurrent: dict[int, list[mx.array]] = {}  # by layer: the parts of its state, (lanes, ...)

    def make_room(self, lanes: int, tokens: int) -> None:
        more_lanes, more_tokens = max(lanes - self.lanes, 0), max(capacity_for(tokens) - self.capacity, 0)
        if more_lanes or more_tokens:
            _rewrite(self.attention, lambda x: mx.pad(x, [(0, more_lanes), (0, 0), (0, more_tokens), (0, 0)]))
        if more_lanes:
            _rewrite(self.recurrent, lambda x: mx.pad(x, [(0, more_lanes), *[(0, 0)] * (x.ndim - 1)]))
        self.lanes += more_lanes
        self.capacity += more_tokens

    def keep(self, lanes: list[int]) -> None:
        """Drops the other lanes, so that a step computes nothing for them."""
        _rewrite(self.attention | self.recurrent, lambda x: x[mx.array(lanes, mx.int32)])
        self.lanes = len(lanes)

    def put_keys_and_values(self, layer: int, lane: int, pair: Sequence[mx.array]) -> None:
        """Each is (tokens, key heads, dim)."""
        # Zeros cover what the last answer left: a mask does not hide a value that overflowed.
        padded = [mx.pad(x.swapaxes(0, 1), [(0, 0), (0, self.capacity - len(x)), (0, 0)]) for x in pair]
        self._put(self.attention, layer, lane, padded)

    def put_state(self, layer: int, lane: int, state: Sequence[mx.array]) -> None:
        self._put(self.recurrent, layer, lane, state)

    def _put(self, layers: dict[int, list[mx.array]], layer: int, lane: int, parts: Sequence[mx.array]) -> None:
        if layer not in layers:
            layers[layer] = [mx.zeros((self.lanes, *part.shape), part.dtype) for part in parts]
        for held, part in zip(layers[layer], parts):
            held[lane] = part


def _rewrite(layers: dict[int, list[mx.array]], change: Callable[[mx.array], mx.array]) -> None:
    for arrays in layers.values():
        arrays[:] = map(change, arrays)
        mx.eval(arrays)  # a layer at a time, so that the cache never exists twice


class StepStream(Stream):
    """One slot for each lane, which holds `lengths[lane]` tokens before it. All lanes go in one call."""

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
        queries = q[:, :, None]  # (lanes, heads, 1, dim)
        mixed = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=q.shape[-1] ** -0.5, mask=mask)
        return mixed.squeeze(2)

    def _visible(self, window: int | None) -> tuple[int, mx.array | None]:
        """The first place that any lane sees, and which each sees from there. With no gradient, Metal fuses a mask."""
        if window not in self._windows:
            firsts = np.maximum(self._lengths - (window or self._longest) + 1, 0)
            places = np.arange(firsts.min(), self._longest)
            visible: np.ndarray = (firsts <= places) & (places <= self._lengths)  # (lanes, 1, 1, places)
            self._windows[window] = int(places[0]), None if visible.all() else mx.array(visible)
        return self._windows[window]

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        state = self._cache.recurrent[layer]
        outputs, state[:] = recurrence(tuple(state), *(x[:, None] for x in inputs))  # sequences of one token
        return outputs.squeeze(1)
