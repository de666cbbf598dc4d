"""Keeps the line of pictures that are to be labelled, from the labels and the embeddings so far."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from .embeddings import Embeddings
from .items import Item
from .ordering import FEWEST_FOR_DOUBT, Probe, is_scoring_due, kept_for_scoring, most_useful, random_order

AHEAD = 3  # cards whose places are fixed, so that the browser can load their pictures beforehand
PLANNED, CANDIDATES, MOST_COVERING, MOST_FITTED = 12, 1024, 2048, 1024  # pictures; the last three bound the time
LOOK_ALIKES = 24


class Queue:
    """Pictures are known by their indices. Until they have embeddings, they come in a random order."""

    def __init__(self, items: Sequence[Item], trained: Collection[int], is_distilled: bool = False) -> None:
        """`trained` are the pictures that the starting adapter has seen, which can give it no true score.

        One that `is_distilled` saw them with no labels. They are still to label, so the others make up its whole share.
        """
        self.order = random_order([item.name for item in items])
        drawn = sorted(self.order, key=trained.__contains__) if is_distilled else self.order
        self._scoring = [index for index in kept_for_scoring(drawn) if index not in trained]
        self.for_scoring = frozenset(self._scoring)
        self.embeddings = Embeddings(len(items))
        self.ahead: list[int] = []
        self.plan: list[int] = []  # the most useful after those ahead
        self.probe: Probe | None = None
        self._rng = np.random.default_rng(0)

    def fill(self, done: Collection[int], for_scoring: int, for_training: int) -> None:
        """Tops up the cards ahead. `done` are labelled or skipped, and the counts are those of the labels."""
        ahead = [index for index in self.ahead if index not in done]

        def first_of(indices: Iterator[int]) -> int | None:
            return next((index for index in indices if index not in done and index not in ahead), None)

        while len(ahead) < AHEAD:
            own = sum(index in self.for_scoring for index in ahead)
            training = (index for index in chain(self.plan, self.order) if index not in self.for_scoring)
            is_due = is_scoring_due(for_scoring + own, for_training + len(ahead) - own)
            found = first_of(chain(self._scoring, training) if is_due else chain(training, self._scoring))
            if found is None:
                break
            ahead.append(found)
        self.ahead = ahead

    def upcoming(self, done: Collection[int], count: int) -> list[int]:
        """Returns the pictures that are likeliest to be shown soon."""
        scoring = islice((index for index in self._scoring if index not in done), max(count // 5, 2))
        rest = (index for index in self.order if index not in self.for_scoring)
        found: dict[int, None] = {}
        for index in chain(self.ahead, self.plan, scoring, rest):
            found |= {} if index in done else {index: None}
            if len(found) == count:
                break
        return list(found)

    def rank(self, classes: Mapping[int, str], done: Collection[int], confidences: Mapping[int, float]) -> None:
        """Fits the probe on the training labels of `classes`, and plans the next pictures.

        Where answers are not classes, a tuned model's `confidences` take the place of the probe's margins.
        """
        is_known = self.embeddings.is_known.copy()
        vectors, seen = self.embeddings.vectors, Counter[str]()
        most = max(MOST_FITTED // (len(set(classes.values())) or 1), 2)
        fitted = []
        for index in (index for index in self.order if index in classes and is_known[index]):
            seen[classes[index]] += 1
            fitted += [index] * (seen[classes[index]] <= most)
        self.probe = probe = Probe.fit(vectors[fitted], [classes[index] for index in fitted])
        is_taken, is_free = np.zeros(len(vectors), bool), is_known.copy()
        is_taken[[*done, *self.ahead]], is_free[self._scoring] = True, False
        covering, pool = np.flatnonzero(is_free & is_taken), np.flatnonzero(is_free & ~is_taken)
        answered = pool[np.isin(pool, list(confidences))]
        pool = self._sample(answered if len(answered) >= PLANNED else pool, CANDIDATES)
        sureness = None
        if len(answered) >= PLANNED:
            sureness = np.array([confidences[index] for index in pool.tolist()])
        elif probe and len(fitted) >= FEWEST_FOR_DOUBT:
            sureness = probe.margins(vectors[pool])
        picks = most_useful(vectors[pool], vectors[self._sample(covering, MOST_COVERING)], sureness, PLANNED)
        self.plan = pool[picks].tolist()

    def suggestion(self, index: int) -> str | None:
        probe = self.probe
        return probe.answers(self.embeddings.vectors[[index]])[0] if probe and self.embeddings.is_known[index] else None

    def look_alikes(self, index: int, done: Collection[int]) -> list[int]:
        """Returns the nearest pictures that are still to label. Those for scoring are only ever labelled one by one."""
        is_free = self.embeddings.is_known.copy()
        if not is_free[index]:
            return []
        is_free[[index, *done, *self._scoring]], vectors = False, self.embeddings.vectors
        nearest = np.argsort(-(vectors @ vectors[index]))
        return list(map(int, nearest[is_free[nearest]][: LOOK_ALIKES - 1]))

    def _sample(self, indices: np.ndarray, most: int) -> np.ndarray:
        return indices if len(indices) <= most else self._rng.choice(indices, most, replace=False)
