"""This module chooses the examples of each update, and divides them among ranks.

Each choice is a pure function of the examples, the seed and the step. So a run resumes from its step alone, and all
ranks agree without talking.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from .example import Example

Item = TypeVar("Item")


class Share(NamedTuple):
    """One source gives these training rows, and an epoch sees each of them `weight` times on average."""

    rows: range  # indices into the training examples
    weight: float

    @property
    def rows_per_epoch(self) -> int:
        return max(round(len(self.rows) * self.weight), 1)


def content_key(example: Example) -> str:
    """Returns a digest that is equal for examples with the same tokens and the same images."""
    tokens = b"".join(sequence.ids.tobytes() for sequence in example.sequences)
    return xxhash.xxh3_128_hexdigest(tokens + "".join(image.info.digest for image in example.images).encode())


def image_groups(examples: Sequence[Example]) -> list[list[int]]:
    """Groups the indices of examples that open with the same image. One without images is a group of its own."""
    groups: dict[Hashable, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.images[0].key if example.images else index, []).append(index)
    return list(groups.values())


class BatchSampler:
    """Shuffles the examples anew for each epoch, and cuts them into updates of `batch_size`.

    Each example is in exactly one update of an epoch, unless its source has a weight other than 1. Only an epoch's last
    update may be short. With `group_by_image`, examples about one image go into the same update where they can, so that
    the image is computed once for all of them.

    With several `views`, index `view * len(examples) + i` is example `i` in that view. An example goes through its
    views epoch by epoch, and those about one image keep in step.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        batch_size: int,
        seed: int,
        group_by_image: bool,
        shares: Sequence[Share] = (),
        views: int = 1,
    ) -> None:
        self._groups = image_groups(examples) if group_by_image else [[index] for index in range(len(examples))]
        self.batch_size, self._seed, self._example_count = batch_size, seed, len(examples)
        self.views, self._first_views = views, np.zeros(len(examples), int)
        for number, group in enumerate(image_groups(examples) if views > 1 else ()):
            self._first_views[group] = number % views
        self._shares = [share for share in shares if share.weight != 1]
        self.rows_per_epoch = len(examples) + sum(share.rows_per_epoch - len(share.rows) for share in self._shares)
        self.updates_per_epoch = math.ceil(self.rows_per_epoch / batch_size)
        self.epoch = lru_cache(maxsize=2)(self._epoch)

    def update(self, step: int) -> list[int]:
        """Returns the indices of the examples that a step trains on. Steps count from 1."""
        epoch, position = divmod(step - 1, self.updates_per_epoch)
        indices = self.epoch(epoch)[position]
        return ((self._first_views[indices] + epoch) % self.views * self._example_count + indices).tolist()

    def rows_within(self, steps: int) -> list[int]:
        """Returns the index of each example that the first `steps` updates use, in the order of first use."""
        seen: dict[int, None] = {}
        for step in range(1, steps + 1):
            seen.update(dict.fromkeys(self.update(step)))
            if len(seen) == self._example_count * self.views:
                break
        return list(seen)

    def _weighted_groups(self, epoch: int) -> list[list[int]]:
        """Returns the epoch's groups, in which each example occurs as often as its source's weight asks.

        A weighted source is shuffled once into a cycle, and each epoch takes the next `rows_per_epoch` places of it.
        So with a weight of 0.5, two epochs see each row once. Repeats form groups of their own, or one example's
        repeats would fill an update.
        """
        if not self._shares:
            return self._groups
        counts = np.ones(self._example_count, int)  # (examples,)
        for share in self._shares:
            cycle = np.random.default_rng([self._seed, share.rows.start, 1]).permutation(len(share.rows))
            places = epoch * share.rows_per_epoch + np.arange(share.rows_per_epoch)
            counts[share.rows] = np.bincount(cycle[places % len(cycle)], minlength=len(cycle))
        return [
            [index for index in group if counts[index] > repeat]
            for group in self._groups
            for repeat in range(counts[group].max())
        ]

    def _epoch(self, epoch: int) -> list[list[int]]:
        """Returns an epoch's updates, each a list of indices.

        Each group fills as many whole updates as it can. What remains of the groups is joined, in a random order of
        groups, and cut into further updates. Then the updates are shuffled, and a short one stays last.
        """
        random = np.random.default_rng([self._seed, epoch])
        size, groups = self.batch_size, self._weighted_groups(epoch)
        updates: list[list[int]] = []
        remainders: list[int] = []
        for position in random.permutation(len(groups)):
            group = groups[position]
            indices = random.permutation(group).tolist() if len(group) > 1 else group
            whole = len(indices) - len(indices) % size
            updates += chunks(indices[:whole], size)
            remainders += indices[whole:]
        updates += chunks(remainders, size)
        short = [updates.pop()] if updates and len(updates[-1]) < size else []
        return [updates[position] for position in random.permutation(len(updates))] + short


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def split_to_fit(items: Sequence[Item], fits: Callable[[list[Item]], bool]) -> list[list[Item]]:
    """Cuts the items, in order, into runs that are each as long as fits. An item that does not fit alone is a run.

    This is the one splitter: micro-batches, calls of the tower and groups of tensors differ only in what `fits`.
    """
    runs: list[list[Item]] = []
    for item in items:
        if runs and fits([*runs[-1], item]):
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs


def rank_share(examples: Sequence[Example], indices: Sequence[int], rank: int, ranks: int) -> list[int]:
    """Returns those of `indices` that `rank` computes, which may be none.

    It balances tokens, not examples: from the longest down, each goes to the rank with the fewest tokens so far.
    """
    tokens = {index: sum(sequence.length for sequence in examples[index].sequences) for index in indices}
    loads, own = [0] * ranks, set()
    for index in sorted(indices, key=lambda index: -tokens[index]):
        lightest = loads.index(min(loads))
        loads[lightest] += tokens[index]
        if lightest == rank:
            own.add(index)
    return [index for index in indices if index in own]


def linked(keys: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Groups the rows that share a key, directly or through other rows."""
    leader = list(range(len(keys)))

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    first_seen: dict[Hashable, int] = {}
    for row, own in enumerate(keys):
        for key in own:
            leader[find(row)] = find(first_seen.setdefault(key, row))
    groups: dict[int, list[int]] = {}
    for row in range(len(keys)):
        groups.setdefault(find(row), []).append(row)
    return list(groups.values())
