"""Chooses which pictures to label next, and suggests classes from the labels so far.

A picture is worth labelling by how much nearer it brings the others to a labelled one (greedy facility location):

    gain(i) = sum over j of weight(j) * max(similarity(i, j) - similarity of j to its nearest labelled picture, 0)

With equal weights, that picks typical pictures that cover the set, as TypiClust does (arXiv:2202.02794). Once
something can be unsure of a picture, the weights go by that doubt, so the picks are uncertain and still varied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

SCORING_SHARE, MOST_FOR_SCORING = 0.2, 200
FEWEST_FOR_DOUBT = 8  # labels
RIDGE, BIAS = 0.1, 0.1


def random_order(names: Sequence[str], seed: int = 0) -> list[int]:
    """Shuffles by a hash of each name, so that the order outlasts a restart and new pictures."""
    return sorted(range(len(names)), key=lambda index: xxhash.xxh3_64_intdigest(ascii(names[index]).encode(), seed))


def kept_for_scoring(order: Sequence[int]) -> list[int]:
    """Returns the random share that is never trained on. No model has a say in it, so its score is true."""
    return list(order[: math.ceil(SCORING_SHARE * len(order))])


def is_scoring_due(for_scoring: int, for_training: int) -> bool:
    """Tells whether the next label should be one for scoring, given the counts so far."""
    return for_scoring + 1 <= min(SCORING_SHARE * (for_scoring + for_training + 1), MOST_FOR_SCORING)


@dataclass(frozen=True)
class Probe:
    """Is a ridge regression from embeddings to classes. It is solved over the labels, so it is quick to fit again."""

    classes: list[str]
    weight: np.ndarray  # (width, classes)
    bias: np.ndarray  # (classes,)

    @classmethod
    def fit(cls, vectors: np.ndarray, labels: Sequence[str]) -> "Probe | None":
        classes = sorted(set(labels))
        if len(classes) < 2:
            return None
        one_hot = (np.array(labels, object)[:, None] == np.array(classes, object)).astype(np.float32)
        dual = np.linalg.solve(vectors @ vectors.T + BIAS + RIDGE * np.eye(len(labels), dtype=np.float32), one_hot)
        return cls(classes, vectors.T @ dual, BIAS * dual.sum(axis=0))

    def answers(self, vectors: np.ndarray) -> list[str]:
        return [self.classes[index] for index in (vectors @ self.weight + self.bias).argmax(axis=1)]

    def margins(self, vectors: np.ndarray) -> np.ndarray:
        """Returns by how much each picture's best class leads the next."""
        scores = np.sort(vectors @ self.weight + self.bias, axis=1)
        return scores[:, -1] - scores[:, -2]


def most_useful(candidates: np.ndarray, labelled: np.ndarray, sureness: np.ndarray | None, count: int) -> list[int]:
    """Returns the indices of the best `count` candidates, in order. Both arrays are (pictures, width).

    `sureness` is a margin or a confidence for each candidate. Only its ranks count.
    """
    similarity = candidates @ candidates.T
    covered = (candidates @ labelled.T).max(axis=1, initial=0)
    ranks = np.zeros(len(candidates)) if sureness is None else sureness.argsort().argsort() / len(candidates)
    weights, picks = ((1 - ranks) ** 2).astype(np.float32), list[int]()
    for _ in range(min(count, len(candidates))):
        gains = (similarity - covered).clip(0) @ weights
        gains[picks] = -1
        picks.append(int(gains.argmax()))
        covered = np.maximum(covered, similarity[picks[-1]])
    return picks
