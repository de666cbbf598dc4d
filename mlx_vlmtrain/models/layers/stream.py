"""The only place that knows where one sequence ends and the next begins.

Norms, projections and MLPs treat each token alone, so they run on the flat stream. Attention and recurrence do not,
so they ask the stream, which keeps each sequence to itself.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from ...data.collate import KVCache
from ...kernels import device
from ...kernels.attention import attend
from ...kernels.banded_attention import CAUSAL, AttentionWindow, Band, BandedAttention, is_plain
from ...kernels.split import split
from ...kernels.stacked_attention import Span, StackedAttention

# (state or None, *inputs of one sequence) -> (outputs, state)
Recurrence = Callable[..., tuple[mx.array, Any]]
JOINED = -1  # in a Past, stands for every attention layer: each array is then (layers, tokens, key heads, dim)


def joined(past: KVCache, attention_layers: Sequence[int]) -> KVCache:
    """The past with all its keys in one array and all its values in another, which a GPU can copy at one go."""
    if not attention_layers:
        return past
    keys, values = (mx.stack(list(arrays)) for arrays in zip(*(past[layer] for layer in attention_layers)))
    return {JOINED: (keys, values)} | {layer: state for layer, state in past.items() if layer not in attention_layers}


def _remembered(past: KVCache, layer: int) -> tuple[mx.array, mx.array]:
    """One attention layer's keys and values."""
    if JOINED not in past:
        return past[layer]
    index = layer - sum(JOINED < recurrent < layer for recurrent in past)
    keys, values = (x[index : index + 1].squeeze(0) for x in past[JOINED])  # an integer index would copy
    return keys, values


class Stream:
    def __init__(
        self,
        offsets: Sequence[int],
        parents: Sequence[int | None],
        output_slots: np.ndarray,
        kv_caches: Sequence[KVCache | None] = (),
        image_slots: Sequence[int] | np.ndarray = (),
    ) -> None:
        """`kv_caches[i]` stands for tokens that were computed earlier, and come before segment i and its ancestors."""
        self.offsets, self.output_slots = offsets, output_slots
        self.kv_caches = list(kv_caches) or [None] * len(parents)
        self.sizes: list[int] = np.diff(offsets).tolist()
        self.paths: list[list[int]] = []  # for each segment: its ancestors, then itself
        for index, parent in enumerate(parents):
            self.paths.append([index] if parent is None else [*self.paths[parent], index])
        self._distinct_pasts = {id(past): past for past in self.kv_caches if past}
        self._stacked: dict[bool, StackedAttention] = {}  # by `outputs_only`
        self._banded: dict[tuple[bool, AttentionWindow], BandedAttention | None] = {}
        self.image_slots = np.sort(image_slots).astype(int)

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, outputs_only: bool, reach: AttentionWindow = CAUSAL
    ) -> mx.array:
        """All are (slots, heads, dim). With `outputs_only`, q holds the output slots alone."""
        self.remember(layer, k, v)
        return self.read(layer, q, k, v, outputs_only, reach)

    def remember(self, layer: int, k: mx.array, v: mx.array) -> None:
        """For streams whose sequences will be continued."""

    def read(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, outputs_only: bool, reach: AttentionWindow
    ) -> mx.array:
        """`attend`, to the keys and values that `layer` has given already. A later layer may ask too."""
        slots = self.output_slots if outputs_only else np.arange(self.offsets[-1])
        if reach != CAUSAL and (outputs_only, reach) not in self._banded:
            bands = [Band.of(span, self._ahead(slots[span.queries]), reach) for span in self._spans(layer, slots)]
            self._banded[outputs_only, reach] = None if is_plain(bands, reach) else BandedAttention(bands, reach)
        banded = self._banded.get((outputs_only, reach))
        if not banded and not device.prefers_stacked_attention():
            return self._attend_apart(layer, q, k, v, outputs_only)
        if not banded and outputs_only not in self._stacked:
            self._stacked[outputs_only] = StackedAttention(self._spans(layer, slots))
        pieces = [(k, v), *(_remembered(past, layer) for past in self._past_pieces)]
        k, v = (mx.concatenate(list(arrays)) for arrays in zip(*pieces))  # the slots, then the pasts' tokens
        return (banded or self._stacked[outputs_only])(q, k, v)

    def _ahead(self, slots: np.ndarray) -> np.ndarray:
        """For each of these slots, the later ones of its picture. A picture never crosses a segment's end."""
        pictures, ahead = self.image_slots, np.zeros(self.offsets[-1], int)
        for run in filter(len, np.split(pictures, np.flatnonzero(np.diff(pictures) != 1) + 1)):
            ahead[run] = run[-1] - run
        return ahead[slots]

    def _attend_apart(self, layer: int, q: mx.array, k: mx.array, v: mx.array, outputs_only: bool) -> mx.array:
        keys, values = self._histories(layer, k, v)
        runs = self._output_runs() if outputs_only else [(index, size, 0) for index, size in enumerate(self.sizes)]
        sizes = [size for _, size, _ in runs]
        results = []
        for queries, (segment, _, unseen) in zip(split(q, sizes), runs):
            key, value = keys[segment], values[segment]
            if unseen:
                key, value = key[:-unseen], value[:-unseen]
            results.append(attend(queries[None], key[None], value[None], causal=True).squeeze(0))
        return mx.concatenate(results)

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        """Runs each sequence from its own state, so that nothing crosses from one to the next."""
        results = []
        for size, past, *history in zip(self.sizes, self.kv_caches, *map(self._with_ancestors, inputs)):
            outputs, _ = recurrence(past[layer] if past else None, *history)
            results.append(outputs[-size:])
        return mx.concatenate(results)

    def _histories(self, layer: int, k: mx.array, v: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        keys, values = self._with_ancestors(k), self._with_ancestors(v)
        for index, past in enumerate(self.kv_caches):
            if past:
                past_keys, past_values = _remembered(past, layer)
                keys[index] = mx.concatenate([past_keys, keys[index]])
                values[index] = mx.concatenate([past_values, values[index]])
        return keys, values

    def _with_ancestors(self, x: mx.array) -> list[mx.array]:
        segments = split(x, self.sizes)
        return [mx.concatenate([segments[index] for index in path]) for path in self.paths]

    def _output_runs(self) -> list[tuple[int, int, int]]:
        """For each unbroken run of output slots: its segment, its length, and the slots of the segment after it."""
        slots = self.output_slots
        segments = np.searchsorted(self.offsets, slots, side="right") - 1
        breaks = np.flatnonzero((np.diff(slots) != 1) | (np.diff(segments) != 0)) + 1
        return [
            (int(segment[0]), len(run), self.offsets[segment[0] + 1] - int(run[-1]) - 1)
            for run, segment in zip(np.split(slots, breaks), np.split(segments, breaks))
        ]

    def _spans(self, layer: int, slots: np.ndarray) -> list[Span]:
        """For queries at these slots, and keys that are all the slots and then each distinct past's tokens."""
        lengths = [len(_remembered(past, layer)[0]) for past in self._distinct_pasts.values()]
        bounds = pairwise(accumulate(lengths, initial=self.offsets[-1]))
        past_keys = {identity: np.arange(*bound) for identity, bound in zip(self._distinct_pasts, bounds)}
        own_keys = [np.arange(start, end) for start, end in pairwise(self.offsets)]
        spans = []
        for past, path, (start, end) in zip(self.kv_caches, self.paths, pairwise(self.offsets)):
            queries = np.arange(*np.searchsorted(slots, [start, end]))
            if len(queries):
                keys = np.concatenate([*([past_keys[id(past)]] if past else []), *(own_keys[i] for i in path)])
                places = len(keys) - (end - slots[queries])
                spans.append(Span(keys[: places[-1] + 1], queries, places))
        return spans

    @cached_property
    def _past_pieces(self) -> list[KVCache]:
        """Joined pasts become one, so that a layer copies one piece however many there are."""
        kv_caches = list(self._distinct_pasts.values())
        if not kv_caches or any(JOINED not in past for past in kv_caches):
            return kv_caches
        keys, values = (mx.concatenate(list(arrays), axis=1) for arrays in zip(*(past[JOINED] for past in kv_caches)))
        return [kv_caches[0] | {JOINED: (keys, values)}]
