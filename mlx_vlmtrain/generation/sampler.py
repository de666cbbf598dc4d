"""Generate several answers at once, on the same flat stream as training. Each sequence has its own KV cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.collate import pack
from ..data.encode import Encoder
from ..data.example import TokenSequence
from ..kernels import device
from ..models.features import Features
from ..models.layers.stream import CachedStream
from ..models.network import Network


def decode(
    network: Network,
    features: Features,
    encoder: Encoder,
    prompts: Sequence[TokenSequence],
    max_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[dict[int, int]]:
    """Yields the next token of each unfinished prompt, by its index. An end-of-turn token is not yielded."""
    network.eval()
    batch = features.batch(pack(prompts, encoder.imaging))
    caches: list[dict[int, Any]] = [{} for _ in prompts]
    first_positions = batch.packing.positions[:, batch.packing.output_slots] + 1
    with device.gradient_free():
        logits = network.head(network(batch, CachedStream(batch.sequence_offsets, caches)))
    active, key = list(range(len(prompts))), mx.random.key(seed)
    for count in range(max_tokens):
        key, draw = mx.random.split(key)
        chosen = mx.random.categorical(logits / temperature, key=draw) if temperature else logits.argmax(axis=-1)
        tokens = {i: int(t) for i, t in zip(active, np.array(chosen)) if t not in encoder.renderer.stop_ids}
        if tokens:
            yield tokens
        active = [index for index in tokens if prompts[index].length + count < encoder.capacity.context]
        if not active or count + 1 == max_tokens:
            return
        stream = CachedStream(range(len(active) + 1), [caches[index] for index in active])
        with device.gradient_free():
            x = network.embed(mx.array([tokens[index] for index in active]))
            logits = network.head(network.decoder(x, first_positions[:, active] + count, stream))


def answers(
    network: Network, features: Features, encoder: Encoder, prompts: Sequence[TokenSequence], max_tokens: int
) -> list[str]:
    """Greedy."""
    generated: list[list[int]] = [[] for _ in prompts]
    for step in decode(network, features, encoder, prompts, max_tokens):
        for index, token in step.items():
            generated[index].append(token)
    return [encoder.renderer.vocabulary.decode(tokens).strip() for tokens in generated]
