"""Find the tokens that sequences have in common at their start, so that they are computed once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .example import Expanded, TokenSequence

SHORTEST_SHARED = 9  # a shorter prefix would not repay its own attention call


class Segment(NamedTuple):
    """Tokens `start` to `end` of all the sequences in `members`, which follow the segment `parent`."""

    members: tuple[int, ...]
    start: int
    end: int
    parent: int | None


def picture_prefix(sequence: TokenSequence, closing_tokens: int) -> TokenSequence | None:
    """The sequence through the last image before its first answer, with that image's closing mark."""
    predicting = int(sequence.is_target.argmax()) - 1  # the token that predicts the first target has to be trained
    runs = np.flatnonzero(sequence.ids[: max(predicting, 0)] == sequence.image_token_id)
    if not len(runs):
        return None
    end = min(int(runs[-1]) + 1 + closing_tokens, predicting)
    run_counts = np.cumsum([len(image.geometry.runs) for image in sequence.images])
    images = sequence.images[: np.searchsorted(run_counts, len(runs)) + 1]
    length = end - len(runs) + sum(image.geometry.tokens for image in images)
    return TokenSequence(sequence.ids[:end], sequence.is_target[:end], sequence.image_token_id, images, length, 0)


def segments_of(
    sequences: Sequence[TokenSequence], inputs: Sequence[Expanded], share: bool, roots: Sequence[Hashable]
) -> list[Segment]:
    """A tree of segments, parents first. Only sequences with one root share; without sharing, each is one segment."""
    if not share:
        return [Segment((index,), 0, len(item.tokens), None) for index, item in enumerate(inputs)]
    numbers: dict[Hashable, int] = {}
    keys = []
    for sequence, item in zip(sequences, inputs):
        # Placeholders are equal only if they stand for the same picture.
        pictures = [-1 - numbers.setdefault(image.key, len(numbers)) for image in sequence.images]
        picture_of_token = np.array([*pictures, 0])[item.image_index]  # text has index -1
        keys.append(np.where(item.image_index < 0, item.tokens, picture_of_token))

    segments: list[Segment] = []
    trees = ([index for index, own in enumerate(roots) if own == root] for root in dict.fromkeys(roots))
    pending: list[tuple[Sequence[int], int, int | None]] = [(members, 0, None) for members in trees]
    for members, start, parent in pending:
        branches: dict[bytes, list[int]] = {}
        for member in members:
            if len(keys[member]) > start:
                opening = keys[member][start : start + SHORTEST_SHARED].tobytes()
                branches.setdefault(opening, []).append(member)
        for branch in branches.values():
            shortest = min(len(keys[member]) for member in branch)
            stacked = np.stack([keys[member][start:shortest] for member in branch])
            differing = np.flatnonzero((stacked != stacked[0]).any(axis=0))
            end = start + int(differing[0]) if len(differing) else shortest
            pending.append((branch, end, len(segments)))
            segments.append(Segment(tuple(branch), start, end, parent))
    return segments
