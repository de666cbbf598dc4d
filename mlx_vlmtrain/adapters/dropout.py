"""This module holds LoRA's dropout."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..data.collate import Packing


class TokenDropout:
    """Applies dropout with a mask that belongs to the token, and not to the batch.

    A mask depends only on the seed, the update, the sequence, the token's place and the layer. So it is the same under
    gradient checkpointing, when a run resumes, and however an update is split over micro-batches or ranks.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._keys: dict[int, mx.array] = {}

    def prepare(self, packing: Packing, seeds: Sequence[Sequence[int]]) -> None:
        """Draws a key for each slot of the next batch, from one seed for each of its sequences."""
        keys = np.empty((len(packing.tokens), 2), np.uint32)
        for slots, seed in zip(packing.sequence_slots, seeds, strict=True):
            keys[slots] = np.random.default_rng(seed).integers(2**32, size=(len(slots), 2), dtype=np.uint32)
        # A layer sees either every slot or, at the decoder's end, the output slots.
        self._keys = {len(chosen): mx.array(chosen) for chosen in (keys[packing.output_slots], keys)}

    def __call__(self, x: mx.array, layer: int) -> mx.array:
        keys = self._keys[len(x)] ^ mx.array([layer, 0], mx.uint32)  # (tokens, 2): a random key for each token
        kept = mx.vmap(lambda key: mx.random.bernoulli(1 - self.rate, x.shape[1:], key=key))(keys)
        return x * kept * (1 / (1 - self.rate))
