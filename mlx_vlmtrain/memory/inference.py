"""Predict the memory of scoring and generating."""

from collections.abc import Sequence

import numpy as np

from ..data.example import TokenSequence
from ..inference.kv_cache import capacity_for
from ..kernels import device
from .footprint import Footprint


class InferenceFootprint(Footprint):
    """All are bytes above the weights."""

    def losses(self, sequences: Sequence[TokenSequence]) -> int:
        """For the losses of these sequences, in one pass. Nothing is taken off for what they share."""
        lengths = np.array([sequence.length for sequence in sequences])
        encoding = self.encoding(image for sequence in sequences for image in sequence.images)
        head = self.losses_bytes(sum(sequence.targets for sequence in sequences))
        return self.forward_only(lengths, lengths, encoding, head)

    def choices(self, questions: Sequence[Sequence[TokenSequence]]) -> int:
        """The same for sequences that differ in their answers alone, whose prompts are computed once."""
        queries, keys = [], []
        for sequences in questions:
            prompt = min(sequence.length - sequence.targets for sequence in sequences)
            queries += [prompt, *(sequence.length - prompt for sequence in sequences)]
            keys += [prompt, *(sequence.length for sequence in sequences)]
        encoding = self.encoding(image for sequences in questions for image in sequences[0].images)
        head = self.losses_bytes(sum(sequence.targets for sequences in questions for sequence in sequences))
        return self.forward_only(np.array(queries), np.array(keys), encoding, head)

    def answering(self, longest: int, encoding: float, at_once: int, lanes: int, tokens: int) -> int:
        """Beside the `cache`, for a pass of `at_once` prompts of the `longest` length, or for a step."""
        # One layer of the cache exists twice as it grows, and a pass lays out what it writes before it does.
        layer = lanes * max(self.past_bytes(capacity_for(tokens)))
        lengths, head = np.full(at_once, longest), lanes * self.logit_bytes * 3
        return self.forward_only(lengths, lengths, encoding, head) + int(3 * layer * device.memory_margin())

    def cache(self, longest: int, lanes: int, tokens: int) -> int:
        """For answers that reach `tokens` with their prompts, and for the openings that a pass reads and writes."""
        return lanes * sum(self.past_bytes(capacity_for(tokens))) + 2 * sum(self.past_bytes(longest))
