"""Attention within one sequence, with no mask array, and rotary positions."""

from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...kernels import device

# Under a gradient, Metal sends this many queries or fewer to a kernel that then throws.
FEW_QUERIES = 8


def attend(q: mx.array, k: mx.array, v: mx.array, causal: bool) -> mx.array:
    """All are (batch, tokens, heads, dim). With `causal`, the queries are the last tokens of the keys."""
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    plain = q.shape[2] <= FEW_QUERIES and not device.is_gradient_free()
    kernel = _plain_attention if plain else device.fused_attention
    return kernel(q, k, v, q.shape[-1] ** -0.5, causal).transpose(0, 2, 1, 3)


def _plain_attention(q: mx.array, k: mx.array, v: mx.array, scale: float, causal: bool) -> mx.array:
    # In float32, as the fused kernel is: Qwen2's scores are large, and 16 bits would round their differences away.
    dtype, (q, k, v) = v.dtype, (x.astype(mx.float32) for x in (q, k, v))
    batch, heads, queries, _ = q.shape
    key_heads, keys = k.shape[1:3]
    # The heads that share a key head are stacked as more queries, which spares copying the keys.
    scores = (q * scale).reshape(batch, key_heads, -1, q.shape[-1]) @ k.swapaxes(-1, -2)
    if causal:
        last_visible = mx.tile(mx.arange(keys - queries, keys), heads // key_heads)
        scores = mx.where(mx.arange(keys) <= last_visible[:, None], scores, -mx.inf)
    return (mx.softmax(scores, axis=-1) @ v).reshape(batch, heads, queries, -1).astype(dtype)


def inverse_frequencies(dims: int, theta: float) -> np.ndarray:
    return 1 / np.float32(theta) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)


@partial(device.compiled, shapeless=True)
def _rotate(a: mx.array, b: mx.array, cos: mx.array, sin: mx.array) -> tuple[mx.array, mx.array]:
    return (a * cos - b * sin).astype(a.dtype), (b * cos + a * sin).astype(a.dtype)


class Rotation(NamedTuple):
    """Tables that are built once a step and serve every layer."""

    cos: mx.array  # (tokens, 1, rotated dims / 2)
    sin: mx.array

    @classmethod
    def of(cls, angles: np.ndarray, dtype: mx.Dtype) -> "Rotation":
        return cls(*(mx.array(table[:, None]).astype(dtype) for table in (np.cos(angles), np.sin(angles))))

    def at(self, rows: mx.array) -> "Rotation":
        return Rotation(self.cos[rows], self.sin[rows])

    def __call__(self, x: mx.array) -> mx.array:
        """x is (..., tokens, heads, dim). Channels past the table are left as they are."""
        half = self.cos.shape[-1]
        a, b, *rest = mx.split(x, [half] if 2 * half == x.shape[-1] else [half, 2 * half], axis=-1)
        return mx.concatenate([*_rotate(a, b, self.cos, self.sin), *rest], -1)
