"""Rotary positions: each pair of a head's channels turns by a position times the pair's frequency."""

from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ...errors import InputError
from ...kernels import device


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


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
        cos, sin = mx.array(np.cos(angles)[:, None]), mx.array(np.sin(angles)[:, None])
        return cls(cos.astype(dtype), sin.astype(dtype))

    def __call__(self, x: mx.array) -> mx.array:
        """x is (..., tokens, heads, dim). Channels past the table are left as they are."""
        half = self.cos.shape[-1]
        cuts = [half] if 2 * half == x.shape[-1] else [half, 2 * half]
        a, b, *rest = mx.split(x, cuts, axis=-1)
        return mx.concatenate([*_rotate(a, b, self.cos, self.sin), *rest], -1)


class Rotary:
    """Each frequency follows one axis of the positions. Plain RoPE has one axis; M-RoPE has time, height and width."""

    def __init__(self, config: Any) -> None:
        rope = config.rope_parameters
        dims = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
        self.frequencies = _scaled(inverse_frequencies(dims, rope["rope_theta"]), rope)
        self.axes = np.zeros(dims // 2, int)  # of each frequency; a family with M-RoPE sets them

    def __call__(self, positions: np.ndarray, dtype: mx.Dtype) -> Rotation:
        followed = positions[self.axes].T.astype(np.float32)  # (axes, tokens) -> (tokens, frequencies)
        return Rotation.of(followed * self.frequencies, dtype)


def _scaled(frequencies: np.ndarray, rope: dict[str, Any]) -> np.ndarray:
    """The kinds of scaling that only slow frequencies down, whatever the length of the sequence."""
    kind = rope.get("rope_type", "default")
    if kind in ("default", "mrope"):
        return frequencies
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (kept + (1 - kept) / rope["factor"])
    raise InputError(
        f"config.json asks for {kind!r} RoPE scaling, which is not supported. "
        "If it was only added for long inputs, remove it."
    )
