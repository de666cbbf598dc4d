"""Scores the boxes and points in an answer by precision, recall, F1 and overlap."""

import math
from collections import deque
from collections.abc import Container, Sequence

from ..data.boxes import Annotation, Box, Corners, is_point
from .answers import Ratio, folded

MIN_OVERLAP = 0.5 - 1e-9  # corners are fractions, so exactly a half may come out just under
POINT_REACH = 0.05  # how far a point may be from the true one, in fractions of the picture's sides


def score_boxes(found: Sequence[Box], truth: Annotation) -> dict[str, Ratio]:
    """Returns precision, recall and F1 at an IoU of 0.5. A box on an empty image is a false positive."""
    near = [[i for i, true in enumerate(truth.boxes) if _closeness(box, true) >= MIN_OVERLAP] for box in found]
    matched = _matched(near)
    hits, claimed, wanted = len(matched), _counted(found, matched, truth), len(truth.boxes)
    scores: dict[str, Ratio] = {
        "precision": (hits, claimed),
        "recall": (hits, wanted),
        "f1": (2 * hits, claimed + wanted),
    }
    # Rightly finding nothing adds to none of those.
    return scores if wanted else scores | {"empty_accuracy": (int(not claimed), 1)}


def overlap(found: Sequence[Box], truth: Annotation) -> float:
    """Returns an F1 in which each pair of boxes counts by its IoU, so that as a reward, nearer is always better."""
    pairs = [(_closeness(box, true), i, j) for i, box in enumerate(found) for j, true in enumerate(truth.boxes)]
    matches: dict[int, int] = {}
    total = 0.0
    for closeness, i, j in sorted(pairs, reverse=True):
        if closeness and i not in matches and j not in matches.values():
            matches[i], total = j, total + closeness
    boxes = _counted(found, matches, truth) + len(truth.boxes)
    return 2 * total / boxes if boxes else 1.0


def _counted(found: Sequence[Box], matched: Container[int], truth: Annotation) -> int:
    """Counts the found boxes, except the unmatched ones that lie in a crowd."""
    return sum(i in matched or not any(_is_in(box, crowd) for crowd in truth.crowds) for i, box in enumerate(found))


def _closeness(box: Box, true: Box) -> float:
    """Returns the IoU of two boxes, or for points a like measure from 0 to 1. A hit begins at a half."""
    if is_point(true.corners):
        is_alike = is_point(box.corners) and folded(box.label) == folded(true.label)
        return is_alike * POINT_REACH / (POINT_REACH + math.dist(box.corners[:2], true.corners[:2]))
    shared = _intersection(box, true)
    return shared and shared / (_area(box.corners) + _area(true.corners) - shared)


def _area(corners: Corners) -> float:
    return max(corners[2] - corners[0], 0) * max(corners[3] - corners[1], 0)


def _intersection(a: Box, b: Box) -> float:
    """Returns the area that two boxes have in common, or 0 if their labels differ."""
    if folded(a.label) != folded(b.label):
        return 0
    p, q = a.corners, b.corners
    return _area((max(p[0], q[0]), max(p[1], q[1]), min(p[2], q[2]), min(p[3], q[3])))


def _is_in(box: Box, crowd: Box) -> bool:
    """Says whether a box lies in a crowd. As in COCO, the overlap is measured against the box's own area."""
    shared = _intersection(box, crowd)
    return shared > 0 and shared >= MIN_OVERLAP * _area(box.corners)


def _matched(candidates: list[list[int]]) -> set[int]:
    """Returns the found boxes in a largest one-to-one matching, given the true boxes that each could match.

    Answers have no confidences, so their order must not matter, as it would in a greedy matching. For each box, a
    breadth-first search looks for an augmenting path.
    """
    owner: dict[int, int] = {}  # the found box that each true box is matched to
    holds: dict[int, int] = {}  # the reverse
    for first in range(len(candidates)):
        reached_from: dict[int, int] = {}
        waiting, free = deque([first]), None
        while waiting and free is None:
            box = waiting.popleft()
            for true in (true for true in candidates[box] if true not in reached_from):
                reached_from[true] = box
                if true not in owner:
                    free = true
                    break
                waiting.append(owner[true])
        while free is not None:  # each box on the path moves over, leaving its own to the one before
            box = reached_from[free]
            left = holds.get(box)
            owner[free], holds[box] = box, free
            free = left
    return set(holds)
