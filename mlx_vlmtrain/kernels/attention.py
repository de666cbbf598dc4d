"""Attention within one sequence."""

import mlx.core as mx
import numpy as np

from . import device

FEW_QUERIES = 8  # under a gradient, Metal sends this many or fewer to a kernel that then throws


def plain_attend(q: mx.array, k: mx.array, v: mx.array, causal: bool = False) -> mx.array:
    k, v = (mx.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))  # several heads may share a key head
    scores = mx.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if causal:
        queries, keys = scores.shape[2:]
        scores = mx.where(mx.tri(queries, keys, keys - queries), scores, -mx.inf)
    return mx.einsum("bhqk,bkhd->bqhd", mx.softmax(scores, axis=-1), v)


def attend(q: mx.array, k: mx.array, v: mx.array, causal: bool = False, mask: mx.array | None = None) -> mx.array:
    """All are (batch, tokens, heads, dim). With `causal`, the queries are the last tokens of the keys.

    Under a gradient, Metal does not fuse a call that has a `mask`, so keep that to a small block.
    """
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    _, heads, queries, dim = q.shape
    scale = dim**-0.5
    if mask is not None:
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
    elif queries <= FEW_QUERIES and not device.is_gradient_free():
        mixed = _few_queries(q, k, v, scale, causal)
    elif queries >= 256 and not causal and heads == k.shape[1] and device.prefers_numpy(q):
        mixed = _numpy_softmax(q * scale, k, v)
    else:
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal" if causal else None)
    return mixed.transpose(0, 2, 1, 3)


def _few_queries(q: mx.array, k: mx.array, v: mx.array, scale: float, causal: bool) -> mx.array:
    dtype = v.dtype
    # In float32, as the fused kernel is: Qwen2's scores are large, and 16 bits would round their differences away.
    q, k, v = (x.astype(mx.float32) for x in (q, k, v))
    batch, heads, queries, dim = q.shape
    key_heads, keys = k.shape[1:3]
    # The heads that share a key head are stacked as more queries, which spares copying the keys.
    scores = (q * scale).reshape(batch, key_heads, -1, dim) @ k.swapaxes(-1, -2)
    if causal:
        last_visible = mx.tile(mx.arange(keys - queries, keys), heads // key_heads)
        scores = mx.where(mx.arange(keys) <= last_visible[:, None], scores, -mx.inf)
    return (mx.softmax(scores, axis=-1) @ v).reshape(batch, heads, queries, -1).astype(dtype)


def _numpy_softmax(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """A head at a time. On a CPU, MLX's exponential would take most of a vision tower's time."""
    heads, count = [], q.shape[0] * q.shape[1]
    for queries, keys, values in zip(*(mx.split(x.flatten(0, 1), count) for x in (q, k, v))):  # views, not copies
        weights = queries @ keys.swapaxes(1, 2)
        view = np.array(weights, copy=False)
        view -= view.max(axis=-1, keepdims=True)
        np.exp(view, out=view)
        heads.append(weights @ values / mx.array(view.sum(axis=-1, keepdims=True)))
        mx.eval(heads[-1])
    return mx.concatenate(heads).reshape(*q.shape[:3], -1)
