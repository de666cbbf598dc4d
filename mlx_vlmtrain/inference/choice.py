"""From logits to one token for each lane. Nothing here waits for the device."""

from typing import NamedTuple

import mlx.core as mx


class Choice(NamedTuple):
    tokens: mx.array  # (lanes,)
    log_probabilities: mx.array  # (lanes,) of those tokens, among the allowed ones and at temperature 1
    largest: mx.array  # (lanes,) the size of the largest logit, which is finite only if all are
    keys: mx.array  # (lanes, 2) for the next choice


def first_key(seed: int, index: int) -> mx.array:
    """Each prompt has its own random numbers, so that its answer does not depend on its neighbours."""
    return mx.random.key(seed) ^ mx.array([index, 0], mx.uint32)


def choose(logits: mx.array, keys: mx.array, temperature: float, allowed: mx.array | None = None) -> Choice:
    """`logits` and `allowed` are (lanes, vocabulary)."""
    logits = logits.astype(mx.float32)
    largest = logits.abs().max(axis=-1)
    if allowed is not None:
        logits = mx.where(allowed, logits, -mx.inf)
    if temperature:
        keys, draws = mx.vmap(mx.random.split, out_axes=1)(keys)
        uniform = mx.vmap(lambda key: mx.random.uniform(shape=(1,), key=key))(draws)  # (lanes, 1)
        tokens = _at_quantile(logits / temperature, uniform)
    else:
        tokens = logits.argmax(axis=-1)
    chosen = mx.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
    return Choice(tokens, chosen - mx.logsumexp(logits, axis=-1), largest, keys)


def _at_quantile(logits: mx.array, quantile: mx.array) -> mx.array:
    """What `mx.random.categorical` does for one lane. It cannot be given a key for each."""
    weights = mx.exp(logits - logits.max(axis=-1, keepdims=True))
    running = weights.cumsum(axis=-1)
    passed = running <= quantile * weights.sum(axis=-1, keepdims=True)
    # The two sums round differently, which must not carry a draw past the last token that has any weight.
    return (passed & (running < running[:, -1:])).sum(axis=-1).astype(mx.uint32)
