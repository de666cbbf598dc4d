"""Dropout whose mask belongs to the token.

A mask depends on the seed, the update, the sequence, the token's place and the layer, and on nothing else. So it is
the same when a layer is recomputed, when a run resumes, and however an update is split over micro-batches or ranks.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..data.collate import Packing


class TokenDropout:
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._keys: dict[int, mx.array] = {}

    def prepare(self, packing: Packing, seeds: Sequence[Sequence[int]]) -> None:
        """One seed for each sequence of the next batch."""
        keys = np.empty((len(packing.tokens), 2), np.uint32)
        for slots, seed in zip(packing.sequence_slots, seeds, strict=True):
            keys[slots] = np.random.default_rng(seed).integers(2**32, size=(len(slots), 2), dtype=np.uint32)
        # A layer sees either every slot or, at the decoder's end, the output slots.
        self._keys = {len(chosen): mx.array(chosen) for chosen in (keys[packing.output_slots], keys)}

    def __call__(self, x: mx.array, layer: int) -> mx.array:
        keys = self._keys[len(x)] ^ mx.array([layer, 0], mx.uint32)
        kept = mx.vmap(lambda key: mx.random.bernoulli(1 - self.rate, x.shape[1:], key=key))(keys)
        return x * kept * (1 / (1 - self.rate))
