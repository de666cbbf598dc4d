"""Turns each picture's image features into one unit vector, so that a dot product says how alike two pictures are."""

from collections.abc import Sequence

import numpy as np

from ..evaluation.linear_probe import RIDGE, second_moment

FITTED_ON, TOKENS = 128, 64  # the first pictures, and the tokens of each, that the whitening is fitted on


def summary_of(tokens: np.ndarray, with_tokens: bool) -> np.ndarray:
    """Returns a picture's mean feature and, if they are wanted, some of its tokens', as (1 + tokens, width)."""
    chosen = np.random.default_rng(0).permutation(len(tokens))[: TOKENS * with_tokens]
    return np.concatenate([tokens.mean(axis=0, keepdims=True), tokens[chosen]])


class Embeddings:
    """Holds the whitened mean feature of each picture that has come so far.

    As in evaluation/linear_probe.py, a direction counts for less if a picture's own tokens vary along it. That needs
    no labels.
    """

    def __init__(self, count: int) -> None:
        self.vectors = np.zeros((count, 0), np.float32)  # (pictures, width)
        self.is_known = np.zeros(count, bool)
        self._first: dict[int, np.ndarray] = {}  # the summaries that it is fitted on, until there are enough
        self._centre = self._whitening = np.zeros(0)

    @property
    def wants_tokens(self) -> bool:
        return self.is_known.sum() < FITTED_ON

    def add(self, summaries: dict[int, np.ndarray]) -> None:
        """Takes what `summary_of` gives, by each picture's number."""
        if not summaries:
            return
        vectors, before = self.vectors, len(self._first)
        if self.wants_tokens:
            self._first |= summaries
            # It is fitted again as the count doubles. Readers keep the old vectors until the new ones are whole.
            if len(self._first).bit_length() > before.bit_length():
                self._fit(list(self._first.values()))
                summaries, vectors = self._first, np.zeros((len(vectors), len(self._centre)), np.float32)
        whitened = (np.array([own[0] for own in summaries.values()]) - self._centre) @ self._whitening
        vectors[list(summaries)] = whitened / np.linalg.norm(whitened, axis=1, keepdims=True).clip(1e-12)
        self.vectors, self.is_known[list(summaries)] = vectors, True
        self._first = self._first if self.wants_tokens else {}

    def _fit(self, summaries: Sequence[np.ndarray]) -> None:
        within = second_moment(np.concatenate([own[1:] - own[0] for own in summaries]))  # (width, width)
        within = within / (within.diagonal().mean() or 1.0) + RIDGE * np.eye(len(within))
        self._centre = np.mean([own[0] for own in summaries], axis=0)
        self._whitening = np.linalg.inv(np.linalg.cholesky(within)).T.astype(np.float32)
