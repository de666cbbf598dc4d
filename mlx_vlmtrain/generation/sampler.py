"""Generate several answers at once, on the same flat stream as training. Each sequence has its own KV cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..data.collate import Batch
from ..kernels import device
from ..models.layers.stream import CachedStream
from ..models.network import Network


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0


class Ending(NamedTuple):
    """Where a model's answers end."""

    stop_ids: frozenset[int]
    context: int  # the most tokens in a prompt and its answer


def sample(network: Network, prompts: Batch, sampling: Sampling, ending: Ending) -> Iterator[dict[int, int]]:
    """Yields the next token of each unfinished prompt, by its index. An end-of-turn token is not yielded."""
    packing = prompts.packing
    lengths = np.diff(packing.offsets)
    first_positions = packing.positions[:, packing.output_slots] + 1  # (axes, prompts)
    caches: list[dict[int, Any]] = [{} for _ in lengths]
    with device.gradient_free():
        logits = network.head(network(prompts, CachedStream(packing.offsets, caches)))

    active, key = list(range(len(lengths))), mx.random.key(sampling.seed)
    for count in range(sampling.max_tokens):
        key, draw = mx.random.split(key)
        if sampling.temperature:
            chosen = mx.random.categorical(logits / sampling.temperature, key=draw)
        else:
            chosen = logits.argmax(axis=-1)
        drawn = zip(active, np.array(chosen).tolist())
        tokens = {index: token for index, token in drawn if token not in ending.stop_ids}
        if tokens:
            yield tokens
        active = [index for index in tokens if lengths[index] + count < ending.context]
        if not active or count + 1 == sampling.max_tokens:
            return
        stream = CachedStream(range(len(active) + 1), [caches[index] for index in active])
        with device.gradient_free():
            x = network.embed(mx.array([tokens[index] for index in active]))
            logits = network.head(network.decoder(x, first_positions[:, active] + count, stream))
