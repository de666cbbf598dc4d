"""Which rows go in which update. Pure functions of the examples, the seed and the step."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from .example import Example

MOST_HELD_OUT = 200  # rows; more would slow validation without changing its verdict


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


class Plan:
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
        leftovers: list[int] = []
        for position in random.permutation(len(groups)):
            group = groups[position]
            rows = random.permutation(group).tolist() if len(group) > 1 else group
            whole = len(rows) - len(rows) % size
            updates += chunks(rows[:whole], size)
            leftovers += rows[whole:]
        updates += chunks(leftovers, size)
        short = [updates.pop()] if updates and len(updates[-1]) < size else []
        return [updates[position] for position in random.permutation(len(updates))] + short


def chunks(rows: Sequence[int], size: int) -> list[list[int]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def hold_out(examples: Sequence[Example], fraction: float | None, seed: int, sources: Sequence[int] = ()) -> set[int]:
    """Rows for validation, chosen so that no image is on both sides. With no fraction, a small share.

    `sources` numbers the source of each row, and each source gives its own share.
    """
    sources = sources or [0] * len(examples)
    sizes = Counter(sources)
    wanted = {source: _share_of(size, fraction) for source, size in sizes.items()}
    # One image that most rows share must not take the training set with it.
    allowed = {source: min(size - 1, max(2 * wanted[source], size // 3)) for source, size in sizes.items()}
    groups = _linked_by_images(examples)
    held: set[int] = set()
    taken: Counter[int] = Counter()
    for position in np.random.default_rng(seed).permutation(len(groups)):
        if all(taken[source] >= wanted[source] for source in sizes):
            break
        own = Counter(sources[row] for row in groups[position])
        is_needed = any(taken[source] < wanted[source] for source in own)
        if is_needed and all(taken[source] + count <= allowed[source] for source, count in own.items()):
            held.update(groups[position])
            taken += own
    return held


def _share_of(rows: int, fraction: float | None) -> int:
    if fraction is None:
        return min(rows // 10, MOST_HELD_OUT)
    return max(round(rows * fraction), 1) if fraction else 0


def _linked_by_images(examples: Sequence[Example]) -> list[list[int]]:
    """Connected components of rows that share any image. Rows without images are linked to their duplicates."""
    leader = list(range(len(examples)))

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    first_seen: dict[Hashable, int] = {}
    for row, example in enumerate(examples):
        for link in [image.info.digest for image in example.images] or [content_key(example)]:
            earlier = first_seen.setdefault(link, row)
            leader[find(row)] = find(earlier)
    return _grouped(find(row) for row in range(len(examples)))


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
