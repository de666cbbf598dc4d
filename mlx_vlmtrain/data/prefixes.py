"""This module finds the tokens that sequences have in common at their start, so that they are computed once."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .example import ExpandedSequence, TokenSequence

SHORTEST_SHARED = 9  # a shorter prefix would not repay its own attention call


class Segment(NamedTuple):
    """A segment holds tokens `start` to `end` of every sequence in `members`, and continues the segment `parent`."""

    members: tuple[int, ...]
    start: int
    end: int
    parent: int | None


def picture_prefix(sequence: TokenSequence, closing_tokens: int) -> TokenSequence | None:
    """Returns the part of a sequence that --fast freezes, or None if no image precedes its first answer.

    That part ends with the last image before the first answer, and includes the tokens that close the image.
    """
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
    sequences: Sequence[TokenSequence], inputs: Sequence[ExpandedSequence], share: bool, roots: Sequence[Hashable]
) -> list[Segment]:
    """Cuts sequences into a tree of segments, so that a common start is computed once. Parents come first.

    The tree is a trie. Sequences that have reached the same place are grouped by their next `SHORTEST_SHARED` tokens.
    Each group becomes one segment, which runs until two members differ or one ends, and its members are then grouped
    again. For two questions about one image, and one about another:

        0 system message -+- 1 image A -+- 3 first question and answer
                          |             +- 4 second question and answer
                          +- 2 image B, its question and answer

    `roots` names the cached prefix that precedes each sequence, and only sequences with the same root can share.
    Without `share`, each sequence is one segment.
    """
    if not share:
        return [Segment((index,), 0, len(item.tokens), None) for index, item in enumerate(inputs)]
    numbers: dict[Hashable, int] = {}
    keys = []  # (tokens,) for each sequence: what has to be equal for two sequences to share a token
    for sequence, item in zip(sequences, inputs):
        # Placeholders match only if they stand for the same image, so each image gets a negative number of its own.
        image_numbers = [-1 - numbers.setdefault(image.key, len(numbers)) for image in sequence.images]
        image_of_token = np.array([*image_numbers, 0])[item.image_index]  # text has index -1
        keys.append(np.where(item.image_index < 0, item.tokens, image_of_token))

    segments: list[Segment] = []
    trees = ([index for index, other in enumerate(roots) if other == root] for root in dict.fromkeys(roots))
    pending: list[tuple[Sequence[int], int, int | None]] = [(members, 0, None) for members in trees]
    for members, start, parent in pending:  # the list grows as it is walked, breadth first
        branches: dict[bytes, list[int]] = {}
        for member in members:
            if len(keys[member]) > start:
                first_tokens = keys[member][start : start + SHORTEST_SHARED].tobytes()
                branches.setdefault(first_tokens, []).append(member)
        for branch in branches.values():
            shortest = min(len(keys[member]) for member in branch)
            stacked = np.stack([keys[member][start:shortest] for member in branch])  # (members, tokens)
            differing = np.flatnonzero((stacked != stacked[0]).any(axis=0))
            end = start + int(differing[0]) if len(differing) else shortest
            pending.append((branch, end, len(segments)))
            segments.append(Segment(tuple(branch), start, end, parent))
    return segments
