"""Holds a user's settings for how answers are drawn, and draws among whole choices by them."""

from dataclasses import fields
from math import inf
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import xxhash

from ..config import TrainConfig
from ..errors import InputError
from ..kernels.filters import NO_FILTERS, Filters
from ..options import checked, flag


class Decoding(NamedTuple):
    """Says how `generate` and `predict` pick each token. By default they take the likeliest."""

    temperature: float = 0.0
    seed: int = 0
    filters: Filters = NO_FILTERS

    @classmethod
    def of(cls, temperature: float, seed: int, **given: Any) -> "Decoding":
        """Checks a user's arguments. Those of the filters have the ranges that they have in training."""
        if not 0 <= temperature < inf:
            raise InputError(f"--temperature must be a number of at least 0, not {temperature}.")
        if not 0 <= seed < 2**64:
            raise InputError(f"--seed must be at least 0 and below 2**64, not {seed}.")
        specs = {spec.name: spec for spec in fields(TrainConfig)}
        filters = Filters(**{name: checked(specs[name], value) for name, value in given.items()})
        for name in ("top_p", "top_k", "min_p"):
            if not temperature and getattr(filters, name) != getattr(NO_FILTERS, name):
                raise InputError(
                    f"{flag(name)} narrows a random draw, but with --temperature 0 the likeliest token is always "
                    "taken. Drop it, or give a temperature, such as --temperature 0.7."
                )
        return cls(float(temperature), seed if temperature else 0, filters)

    def by_flag(self) -> dict[str, float]:
        values = {"temperature": self.temperature, "seed": self.seed, **self.filters._asdict()}
        return {flag(name): value for name, value in values.items()}

    def seed_for(self, key: str) -> int:
        """Returns the seed of one question among many. It comes from what is asked, and not from where or when."""
        return xxhash.xxh3_64_intdigest(key.encode(), self.seed)

    def choice(self, probabilities: np.ndarray, seed: int) -> int:
        """Draws the index of one of several whole answers. The filters treat each as they would a token."""
        if not self.temperature:
            return int(probabilities.argmax())
        scores = np.log(probabilities + 1e-300)
        if self.filters.truncates:
            kept = self.filters.truncated(mx.array((scores - scores.max()) / self.temperature, mx.float32)[None])
            scores = np.where(np.isfinite(kept[0]), scores, -inf)
        noise = np.random.default_rng(seed).gumbel(size=len(scores))  # which makes the largest a fair draw
        return int(np.argmax(scores + self.temperature * noise))


GREEDY = Decoding()
