"""Which rows go in which update. Pure functions of the examples, the seed and the step."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from .example import Example


class Share(NamedTuple):
    """The training rows of one source."""

    rows: range
    weight: float

    @property
    def rows_per_epoch(self) -> int:
        return max(round(len(self.rows) * self.weight), 1)


def content_key(example: Example) -> str:
    """Equal for rows with the same tokens and the same images."""
    tokens = b"".join(sequence.ids.tobytes() for sequence in example.sequences)
    return xxhash.xxh3_128_hexdigest(tokens + "".join(image.info.digest for image in example.images).encode())


def image_groups(examples: Sequence[Example]) -> list[list[int]]:
    """Rows that open with the same image. A row without images is a group of its own."""
    return _grouped(example.images[0].key if example.images else row for row, example in enumerate(examples))


def _grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return list(groups.values())


class BatchSampler:
    """Every row is in exactly one update of each epoch; only an epoch's last update may be short.

    In a source of another weight than 1, each row is there that many times. Rows take turns at a fraction.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        batch_size: int,
        seed: int,
        group_by_image: bool,
        shares: Sequence[Share] = (),
    ) -> None:
        self._groups = image_groups(examples) if group_by_image else [[index] for index in range(len(examples))]
        self._batch_size, self._seed, self._rows = batch_size, seed, len(examples)
        self._shares = [share for share in shares if share.weight != 1]
        rows = len(examples) + sum(share.rows_per_epoch - len(share.rows) for share in self._shares)
        self.updates_per_epoch = math.ceil(rows / batch_size)
        self.epoch = lru_cache(maxsize=2)(self._epoch)

    def update(self, step: int) -> list[int]:
        """The rows of an update. Steps count from 1."""
        epoch, index = divmod(step - 1, self.updates_per_epoch)
        return self.epoch(epoch)[index]

    def rows_within(self, steps: int) -> list[int]:
        """Those that a run of this length trains on, in the order of their first turns."""
        rows: dict[int, None] = {}
        for step in range(1, steps + 1):
            rows.update(dict.fromkeys(self.update(step)))
            if len(rows) == self._rows:
                break
        return list(rows)

    def _weighted_groups(self, epoch: int) -> list[list[int]]:
        """A row's repeats are in groups of their own, or they would fill one update."""
        if not self._shares:
            return self._groups
        times = np.ones(self._rows, int)
        for share in self._shares:
            ring = np.random.default_rng([self._seed, share.rows.start, 1]).permutation(len(share.rows))
            turns = epoch * share.rows_per_epoch + np.arange(share.rows_per_epoch)
            times[share.rows] = np.bincount(ring[turns % len(ring)], minlength=len(ring))
        return [
            [row for row in group if times[row] > repeat]
            for group in self._groups
            for repeat in range(times[group].max())
        ]

    def _epoch(self, epoch: int) -> list[list[int]]:
        random = np.random.default_rng([self._seed, epoch])
        size, groups = self._batch_size, self._weighted_groups(epoch)
        updates: list[list[int]] = []
        unused_inputs: list[int] = []
        for position in random.permutation(len(groups)):
            group = groups[position]
            rows = random.permutation(group).tolist() if len(group) > 1 else group
            whole = len(rows) - len(rows) % size
            updates += chunks(rows[:whole], size)
            unused_inputs += rows[whole:]
        updates += chunks(unused_inputs, size)
        short = [updates.pop()] if updates and len(updates[-1]) < size else []
        return [updates[position] for position in random.permutation(len(updates))] + short


def chunks(rows: Sequence[int], size: int) -> list[list[int]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def rank_share(examples: Sequence[Example], rows: Sequence[int], rank: int, ranks: int) -> list[int]:
    """The longest rows first, each to the rank with the fewest tokens so far. A share may be empty."""
    tokens = {row: sum(sequence.length for sequence in examples[row].sequences) for row in rows}
    loads, mine = [0] * ranks, set()
    for row in sorted(rows, key=lambda row: -tokens[row]):
        lightest = loads.index(min(loads))
        loads[lightest] += tokens[row]
        if lightest == rank:
            mine.add(row)
    return [row for row in rows if row in mine]
