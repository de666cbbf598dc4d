"""This module splits an array so that the gradient is one concatenation."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import mlx.core as mx

MOST_PIECES = 10  # beyond this `mx.split` makes slices, and each slice's gradient is as large as the whole


def plain_split(x: mx.array, sizes: Sequence[int]) -> list[mx.array]:
    return [x[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def split(x: mx.array, sizes: Sequence[int]) -> list[mx.array]:
    """Splits the first axis into pieces of these sizes, by nesting `mx.split` if there are many."""
    if len(sizes) <= MOST_PIECES:
        return list(mx.split(x, list(accumulate(sizes[:-1])))) if len(sizes) > 1 else [x]
    step = math.ceil(len(sizes) / MOST_PIECES)
    groups = [sizes[start : start + step] for start in range(0, len(sizes), step)]
    parts = split(x, [sum(group) for group in groups])
    return [piece for part, group in zip(parts, groups) for piece in split(part, group)]
