"""The only place that knows where one sequence ends and the next begins.

Norms, projections and MLPs treat each token alone, so they run on the flat stream. Attention and recurrence do not,
so they ask the stream to run them a sequence at a time.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ...kernels.attention import attend

# (state or None, *inputs of one sequence) -> (outputs, state)
Recurrence = Callable[..., tuple[mx.array, Any]]
# What each layer remembers of some tokens: their keys and values, each (tokens, key heads, dim), or a recurrence's state.
Past = dict[int, tuple[mx.array, mx.array]]


class Stream:
    def __init__(
        self,
        offsets: Sequence[int],
        parents: Sequence[int | None],
        output_slots: np.ndarray,
        pasts: Sequence[Past | None] = (),
    ) -> None:
        """`pasts[i]` stands for tokens that were computed earlier, and come before segment i and its ancestors."""
        self.offsets, self.output_slots = offsets, output_slots
        self.pasts = list(pasts) or [None] * len(parents)
        self.sizes: list[int] = np.diff(offsets).tolist()
        self.paths: list[list[int]] = []  # for each segment: its ancestors, then itself
        for index, parent in enumerate(parents):
            self.paths.append([index] if parent is None else [*self.paths[parent], index])

    def attend(self, layer: int, q: mx.array, k: mx.array, v: mx.array, outputs_only: bool) -> mx.array:
        """All are (slots, heads, dim). With `outputs_only`, q holds the output slots alone."""
        keys, values = self._histories(layer, k, v)
        runs = self._output_runs() if outputs_only else [(index, size, 0) for index, size in enumerate(self.sizes)]
        sizes = [size for _, size, _ in runs]
        results = []
        for queries, (segment, _, unseen) in zip(_split(q, sizes), runs):
            key, value = keys[segment], values[segment]
            if unseen:
                key, value = key[:-unseen], value[:-unseen]
            results.append(attend(queries[None], key[None], value[None], causal=True).squeeze(0))
        return mx.concatenate(results)

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        """Runs each sequence from its own state, so that nothing crosses from one to the next."""
        results = []
        for size, past, *history in zip(self.sizes, self.pasts, *map(self._with_ancestors, inputs)):
            outputs, _ = recurrence(past[layer] if past else None, *history)
            results.append(outputs[-size:])
        return mx.concatenate(results)

    def _histories(self, layer: int, k: mx.array, v: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        keys, values = self._with_ancestors(k), self._with_ancestors(v)
        for index, past in enumerate(self.pasts):
            if past:
                keys[index] = mx.concatenate([past[layer][0], keys[index]])
                values[index] = mx.concatenate([past[layer][1], values[index]])
        return keys, values

    def _with_ancestors(self, x: mx.array) -> list[mx.array]:
        segments = _split(x, self.sizes)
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


def _split(x: mx.array, sizes: list[int]) -> list[mx.array]:
    # The gradient of a split is one concatenation; that of n slices is n full-size buffers.
    return list(mx.split(x, list(accumulate(sizes[:-1])))) if len(sizes) > 1 else [x]
