"""Rotary positions: each pair of a head's channels turns by a position times the pair's frequency."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ...errors import InputError
from ...kernels.rotation import rotate


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def inverse_frequencies(dims: int, theta: float) -> np.ndarray:
    return 1 / np.float32(theta) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)


class Rotation(NamedTuple):
    """A table that is built once a step and serves every layer."""

    matrices: mx.array  # (tokens, 1, 2, 2, frequencies)

    @classmethod
    def of(cls, angles: np.ndarray, dtype: mx.Dtype) -> "Rotation":
        cos, sin = np.cos(angles), np.sin(angles)
        matrices = np.array([[cos, -sin], [sin, cos]])  # (2, 2, tokens, frequencies)
        return cls(mx.array(np.moveaxis(matrices, 2, 0)[:, None].copy()).astype(dtype))

    def __call__(self, x: mx.array) -> mx.array:
        """x is (..., tokens, heads, dim). Channels past the table are left as they are."""
        channels = 2 * self.matrices.shape[-1]
        turning, *rest = mx.split(x, [channels], axis=-1) if channels < x.shape[-1] else [x]
        pairs = mx.unflatten(turning, -1, (2, -1))  # a channel's partner is half of them further on
        return mx.concatenate([rotate(pairs, self.matrices).flatten(-2), *rest], axis=-1)


class Rotary:
    """Each frequency follows one axis of the positions. Plain RoPE has one axis; M-RoPE has time, height and width."""

    def __init__(self, rope: dict[str, Any], dim: int) -> None:
        """`rope` is a config's `rope_parameters`, and `dim` the width of a head."""
        turning = int(dim * rope.get("partial_rotary_factor", 1))
        if rope.get("rope_type") == "proportional":  # all of a head's channels are paired, and most pairs stand still
            everything = inverse_frequencies(dim, rope["rope_theta"]) / np.float32(rope.get("factor", 1))
            self.frequencies = everything * (np.arange(dim // 2) < turning // 2)
        else:
            self.frequencies = _scaled(inverse_frequencies(turning, rope["rope_theta"]), rope)
        self.axes = np.zeros(len(self.frequencies), int)  # of each frequency; a family with M-RoPE sets them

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
