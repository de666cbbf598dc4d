"""The kinds of RoPE scaling that only slow frequencies down, whatever the length of the sequence."""

from typing import Any

import numpy as np

ROPE_TYPES = ("default", "mrope", "linear", "llama3")


def scaled(frequencies: np.ndarray, rope: dict[str, Any]) -> np.ndarray:
    if rope.get("rope_type") == "linear":
        return frequencies / rope["factor"]
    if rope.get("rope_type") == "llama3":
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies
