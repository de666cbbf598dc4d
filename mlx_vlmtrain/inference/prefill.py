"""Computes prompts into the KV cache, on the same flat stream as training. A shared prefix is computed once."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice, pairwise, takewhile
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.collate import SHORTEST_SHARED, Packing, PrefixKVCache, pack
from ..data.example import PlacedImage, TokenSequence
from ..data.image_processor import ImageProcessor
from ..kernels import device
from ..models.features import Features
from ..models.layers.stream import Recurrence, Stream
from ..models.network import Network
from .kv_cache import BatchKVCache

READ_AHEAD = 16  # prompts


class Prefill:
    """Prefills prompts. Those of one pass share segments, and one cached prefix is kept from pass to pass."""

    def __init__(
        self, network: Network, image_processor: ImageProcessor, features: Features, cache: BatchKVCache
    ) -> None:
        self._network, self._image_processor, self._features, self._cache = network, image_processor, features, cache
        self.cached_prefix: TokenSequence | None = None
        self._prefix_kv: PrefixKVCache = {}

    def __call__(
        self, prompts: Sequence[TokenSequence], seq_ids: Sequence[int], next_prefix: TokenSequence | None
    ) -> tuple[mx.array, np.ndarray]:
        """Returns the hidden state (prompts, width) and position (axes, prompts) of each prompt's last token.

        All the prompts begin with `self.cached_prefix`. The last also begins with `next_prefix`, which is cached next.
        """
        known = self.cached_prefix.length if self.cached_prefix else 0
        longer = [next_prefix] if next_prefix and next_prefix.length > known else []
        packing = pack(
            [*prompts, *longer], self._image_processor, share_prefixes=True, cached_prefix=self.cached_prefix
        )
        stream = PrefillStream(packing, self._prefix_kv, self._cache, seq_ids)
        batch = self._features.batch(packing)
        with device.gradient_free():
            hidden = self._network(batch, stream)
        if longer:
            self.cached_prefix, self._prefix_kv = next_prefix, stream.next_prefix_kv
        elif next_prefix is None or next_prefix.length < known:
            self.cached_prefix, self._prefix_kv = None, {}
        outputs = packing.target_outputs[: len(prompts)]
        return hidden[mx.array(outputs)], packing.positions[:, packing.output_slots[outputs]]


class PrefillStream(Stream):
    """Writes the keys and values of each sequence to the KV cache. All the sequences continue `prefix_kv`.

    One more sequence than there are `seq_ids` is the next prefix to cache, and goes to `next_prefix_kv`.
    """

    def __init__(self, packing: Packing, prefix_kv: PrefixKVCache, cache: BatchKVCache, seq_ids: Sequence[int]) -> None:
        kv_caches = [prefix_kv] * len(packing.parents)
        super().__init__(packing.offsets, packing.parents, packing.output_slots, kv_caches, packing.image_slots)
        self._packing, self._prefix_kv, self._cache, self._seq_ids = packing, prefix_kv, cache, seq_ids
        self.next_prefix_kv: PrefixKVCache = {}

    def store_kv(self, layer: int, k: mx.array, v: mx.array) -> None:
        sequences_kv = []
        for slots in map(mx.array, self._packing.sequence_slots):
            keys, values = k[slots], v[slots]  # (tokens, key heads, dim)
            if self._prefix_kv:
                prefix_keys, prefix_values = self._prefix_kv[layer]
                keys, values = mx.concatenate([prefix_keys, keys]), mx.concatenate([prefix_values, values])
            sequences_kv.append((keys, values))
        for seq_id, kv in zip(self._seq_ids, sequences_kv):
            self._cache.put_keys_and_values(layer, seq_id, kv)
        self._finish(layer, self._cache.attention[layer], sequences_kv)

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        results: list[mx.array] = []
        states: list[Any] = []  # at the end of each segment
        for (start, end), parent in zip(pairwise(self._packing.offsets), self._packing.parents):
            earlier = self._prefix_kv.get(layer) if parent is None else states[parent]
            result, state = recurrence(earlier, *(x[start:end] for x in inputs))
            results.append(result)
            states.append(state)
        last_slots = [slots[-1] for slots in self._packing.sequence_slots]
        finals = [states[segment] for segment in np.searchsorted(self._packing.offsets, last_slots, side="right") - 1]
        for seq_id, state in zip(self._seq_ids, finals):
            self._cache.put_state(layer, seq_id, state)
        outputs = mx.concatenate(results)
        self._finish(layer, [outputs, *self._cache.recurrent[layer]], finals)
        return outputs

    def _finish(self, layer: int, written: list[mx.array], by_sequence: list[Any]) -> None:
        if len(by_sequence) > len(self._seq_ids):
            first, second = map(mx.contiguous, by_sequence[-1])  # a view would keep all that it is a part of
            self.next_prefix_kv[layer] = first, second
        # Left lazy, the writes would come last, and every layer's inputs to them would be alive until then.
        mx.async_eval(written, self.next_prefix_kv.get(layer))


class PromptQueue:
    """Holds the prompts that wait. It reads only a little ahead, so `prompts` may be lazy and of any length."""

    def __init__(self, prompts: Iterable[TokenSequence], prefetch: Callable[[Iterable[PlacedImage]], None]) -> None:
        self._source, self._prefetch = enumerate(prompts), prefetch
        self._queue: deque[tuple[int, TokenSequence]] = deque()
        self._read()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def take(self, most: int, slots: int, prefix: TokenSequence | None) -> dict[int, TokenSequence]:
        """Returns the next prompt, by index, and those after it that fit in `slots` and also begin with `prefix`."""
        taken: dict[int, TokenSequence] = {}
        while self._queue and len(taken) < most:
            index, prompt = self._queue[0]
            is_repeat = taken.get(index - 1) is prompt  # which is computed once, however often it is answered
            slots -= 0 if is_repeat else prompt.length
            if (
                taken
                and not is_repeat
                and (slots < 0 or (prefix and _common_prefix(prefix, prompt).length < prefix.length))
            ):
                break
            taken[index] = self._queue.popleft()[1]
            self._read()
        return taken

    def prefix_shared_with(self, prompt: TokenSequence) -> TokenSequence | None:
        """Returns what the next prompts have in common with this one, for as long as they show the same pictures."""
        starts = [_common_prefix(prompt, other) for _, other in self._queue]
        alike = takewhile(lambda start: start.length >= SHORTEST_SHARED and start.images == starts[0].images, starts)
        return min(alike, key=lambda start: start.length, default=None)

    def _read(self) -> None:
        for index, prompt in islice(self._source, READ_AHEAD - len(self._queue)):
            previous = {image.key for image in self._queue[-1][1].images} if self._queue else set()
            self._prefetch(image for image in prompt.images if image.key not in previous)
            self._queue.append((index, prompt))


def _common_prefix(first: TokenSequence, second: TokenSequence) -> TokenSequence:
    """Returns what the two start with, short of the last token of `second`, whose hidden state starts its answer."""
    size = min(len(first.ids), len(second.ids) - 1)
    same = first.ids[:size] == second.ids[:size]
    size = size if same.all() else int(same.argmin())
    placeholders = np.flatnonzero(first.ids[:size] == first.image_token_id)  # one for each run of image tokens
    runs, images = 0, []
    for image, other in zip(first.images, second.images):
        if runs == len(placeholders):
            break
        if image.key != other.key:  # placeholders are equal only if they stand for the same picture
            size = int(placeholders[runs])
            break
        runs += len(image.geometry.runs)
        images.append(image)
    length = size - runs + sum(image.geometry.tokens for image in images)
    return replace(first, ids=first.ids[:size], is_target=first.is_target[:size], images=tuple(images), length=length)
