"""Compute prompts into the cache's lanes, on the same flat stream as training. What they share is computed once."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice, pairwise, takewhile
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.collate import SHORTEST_SHARED, KVCache, Packing, pack
from ..data.example import PlacedImage, TokenSequence
from ..data.image_processor import ImageProcessor
from ..kernels import device
from ..models.features import Features
from ..models.layers.stream import Recurrence, Stream
from ..models.network import Network
from .kv_cache import BatchKVCache


class Prefill:
    """Prompts of one pass share segments. From one pass to the next they share an *opening*, whose past is kept."""

    def __init__(
        self, network: Network, image_processor: ImageProcessor, features: Features, cache: BatchKVCache
    ) -> None:
        self._network, self._image_processor, self._features, self._cache = network, image_processor, features, cache
        self.opening: TokenSequence | None = None
        self._past: KVCache = {}

    def __call__(
        self, prompts: Sequence[TokenSequence], lanes: Sequence[int], next_opening: TokenSequence | None
    ) -> tuple[mx.array, np.ndarray]:
        """The hidden state (prompts, width) and position (axes, prompts) of each prompt's last token.

        All the prompts begin with `self.opening`, and the last also with `next_opening`.
        """
        known = self.opening.length if self.opening else 0
        longer = [next_opening] if next_opening and next_opening.length > known else []
        packing = pack([*prompts, *longer], self._image_processor, share_prefixes=True, opening=self.opening)
        stream = PromptStream(packing, self._past, self._cache, lanes)
        batch = self._features.batch(packing)
        with device.gradient_free():
            hidden = self._network(batch, stream)
        if longer:
            self.opening, self._past = next_opening, stream.next_past
        elif next_opening is None or next_opening.length < known:
            self.opening, self._past = None, {}
        outputs = packing.target_outputs[: len(prompts)]
        return hidden[mx.array(outputs)], packing.positions[:, packing.output_slots[outputs]]


class PromptStream(Stream):
    """Leaves each sequence in its lane, and a last one that has no lane in `next_past`. All continue `past`."""

    def __init__(self, packing: Packing, past: KVCache, cache: BatchKVCache, lanes: Sequence[int]) -> None:
        kv_caches = [past] * len(packing.parents)
        super().__init__(packing.offsets, packing.parents, packing.output_slots, kv_caches, packing.image_slots)
        self._packing, self._past, self._cache, self._lanes = packing, past, cache, lanes
        self.next_past: KVCache = {}

    def store_kv(self, layer: int, k: mx.array, v: mx.array) -> None:
        histories = []
        for slots in map(mx.array, self._packing.sequence_slots):
            keys, values = k[slots], v[slots]  # (tokens, key heads, dim)
            if self._past:
                past_keys, past_values = self._past[layer]
                keys, values = mx.concatenate([past_keys, keys]), mx.concatenate([past_values, values])
            histories.append((keys, values))
        for lane, history in zip(self._lanes, histories):
            self._cache.put_keys_and_values(layer, lane, history)
        self._finish(layer, self._cache.attention[layer], histories)

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        results: list[mx.array] = []
        states: list[Any] = []  # at the end of each segment
        for (start, end), parent in zip(pairwise(self._packing.offsets), self._packing.parents):
            earlier = self._past.get(layer) if parent is None else states[parent]
            result, state = recurrence(earlier, *(x[start:end] for x in inputs))
            results.append(result)
            states.append(state)
        last_slots = [slots[-1] for slots in self._packing.sequence_slots]
        finals = [states[segment] for segment in np.searchsorted(self._packing.offsets, last_slots, side="right") - 1]
        for lane, state in zip(self._lanes, finals):
            self._cache.put_state(layer, lane, state)
        outputs = mx.concatenate(results)
        self._finish(layer, [outputs, *self._cache.recurrent[layer]], finals)
        return outputs

    def _finish(self, layer: int, written: list[mx.array], by_sequence: list[Any]) -> None:
        if len(by_sequence) > len(self._lanes):
            first, second = map(mx.contiguous, by_sequence[-1])  # a view would keep all that it is a part of
            self.next_past[layer] = first, second
        # Left lazy, the writes would come last, and every layer's inputs to them would be alive until then.
        mx.async_eval(written, self.next_past.get(layer))


# JOINED: The prompts that wait for a lane, and the start that they have in common with the last one to get one.

READ_AHEAD = 16  # prompts


class PromptQueue:
    """Reads only a little ahead, so `prompts` may be lazy and of any length."""

    def __init__(self, prompts: Iterable[TokenSequence], prefetch: Callable[[Iterable[PlacedImage]], None]) -> None:
        self._source, self._prefetch = enumerate(prompts), prefetch
        self._queue: deque[tuple[int, TokenSequence]] = deque()
        self._read()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def take(self, most: int, slots: int, opening: TokenSequence | None) -> dict[int, TokenSequence]:
        """The next prompt, by index, and those after it that fit in `slots` and also begin with `opening`."""
        taken: dict[int, TokenSequence] = {}
        while self._queue and len(taken) < most:
            index, prompt = self._queue[0]
            is_repeat = taken.get(index - 1) is prompt  # which is computed once, however often it is answered
            slots -= 0 if is_repeat else prompt.length
            if (
                taken
                and not is_repeat
                and (slots < 0 or (opening and _common_start(opening, prompt).length < opening.length))
            ):
                break
            taken[index] = self._queue.popleft()[1]
            self._read()
        return taken

    def opening_shared_with(self, prompt: TokenSequence) -> TokenSequence | None:
        """What the next prompts have in common with this one, for as long as they show the same pictures."""
        starts = [_common_start(prompt, other) for _, other in self._queue]
        alike = takewhile(lambda start: start.length >= SHORTEST_SHARED and start.images == starts[0].images, starts)
        return min(alike, key=lambda start: start.length, default=None)

    def _read(self) -> None:
        for index, prompt in islice(self._source, READ_AHEAD - len(self._queue)):
            previous = {image.key for image in self._queue[-1][1].images} if self._queue else set()
            self._prefetch(image for image in prompt.images if image.key not in previous)
            self._queue.append((index, prompt))


def _common_start(first: TokenSequence, second: TokenSequence) -> TokenSequence:
    """It leaves `second` its last token at least, since the answer starts from that token's hidden state."""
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
