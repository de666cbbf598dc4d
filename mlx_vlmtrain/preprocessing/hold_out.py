"""Which rows are held out for validation.

Each row draws a number from 0 to 1, by a hash of the seed and its picture, and is held out if that is below the share.
So its side stays the same as other rows come, go, move or are corrected.
"""

from collections import Counter
from collections.abc import Sequence

import xxhash

from ..data.example import Example
from .digests import files_of, linked, pictures_of
from .trained_on import TrainedOn

DEFAULT_SHARE = 0.1
FEWEST_ROWS = 10  # a smaller source holds out none, unless a share is given
_LONGEST_NAME = 60
_MOST_TRIES = 10  # where nearly all pictures are copies of each other, each try rules out only a few


def hold_out(
    sources: Sequence[Sequence[Example]], share: float | None, seed: int, earlier: TrainedOn, are_classes: bool = False
) -> set[Example]:
    """Returns rows of each source that nothing in training, or in `earlier`, shares a picture with.

    What `earlier` held out stays held out. With `are_classes`, answers are classes even if each has one row.
    """
    if share == 0:
        return set()
    rows = [example for source in sources for example in source]
    barred = {example for example in rows if example.conversation.is_unchecked}
    barred.update(example for source in sources if share is None and len(source) < FEWEST_ROWS for example in source)
    if len(barred) == len(rows):
        return set()
    barred.update(example for example in rows if not earlier.pictures.isdisjoint(pictures_of(example)))
    choice = _Choice(sources, share or DEFAULT_SHARE, seed, earlier, are_classes)
    for _ in range(_MOST_TRIES):
        held = choice.without(barred)
        trained = TrainedOn.of([example for example in rows if example not in held]).after(earlier)
        leaked = trained.among([example for example in rows if example in held])
        if not leaked:
            return held
        barred |= leaked
    return set()


def is_class_name(answer: str) -> bool:
    return len(answer) <= _LONGEST_NAME and "\n" not in answer and answer[:1] not in "[{"


class _Choice:
    """Rows that share a picture, a document or a clip form a group, which is never divided."""

    def __init__(
        self, sources: Sequence[Sequence[Example]], share: float, seed: int, earlier: TrainedOn, are_classes: bool
    ) -> None:
        self._source = {example: number for number, source in enumerate(sources) for example in source}
        self._sizes, self._share = [len(source) for source in sources], share
        rows = list(self._source)
        files = [files_of(example) for example in rows]
        self._draw = {example: _draw(min(own), seed) for example, own in zip(rows, files)}
        self._wanted = {example for example in rows if self._draw[example] < share or earlier.has_held_out(example)}
        # A group goes by the draw of the row with its least digest, which is as fair to a large group as to a small.
        groups = [[rows[row] for row in sorted(group, key=lambda row: min(files[row]))] for group in linked(files)]
        self._groups = sorted(groups, key=lambda group: self._draw[group[0]])
        self._classes = Counter[str]()
        for source in range(len(sources)):  # the classes of one source do not make classes of another's answers
            own = [[example for example in group if self._source[example] == source] for group in self._groups]
            self._classes += _classes(own, are_classes)

    def without(self, barred: set[Example]) -> set[Example]:
        held: set[Example] = set()
        rows_left, groups_left = Counter(dict(enumerate(self._sizes))), self._classes.copy()

        def take(group: list[Example]) -> None:
            """A class keeps a training row, and a source keeps half of the rows that it should train on."""
            rows = Counter(self._source[example] for example in group)
            labels = [label for label in _labels(group) if label in groups_left]
            leaves_enough = all(
                rows_left[source] - count >= max(self._sizes[source] * (1 - self._share) / 2, 1)
                for source, count in rows.items()
            )
            if leaves_enough and all(groups_left[label] > 1 for label in labels):
                held.update(group)
                rows_left.subtract(rows)
                groups_left.subtract(labels)

        free = [group for group in self._groups if barred.isdisjoint(group)]
        for group in free:
            if self._wanted.issuperset(group):  # all of it, so that a new row can only bring a group into training
                take(group)
        for source, size in enumerate(self._sizes):
            if rows_left[source] == size:  # it is small, or its groups are large
                for group in free:
                    is_due = self._draw[group[0]] < self._share or rows_left[source] == size
                    if is_due and any(self._source[example] == source for example in group):
                        take(group)
        return held


def _draw(digest: str, seed: int) -> float:
    return xxhash.xxh3_64_intdigest(digest.encode(), seed) / 2**64


def _labels(group: Sequence[Example]) -> set[str]:
    return {label for example in group for label in example.conversation.labels if is_class_name(label)}


def _classes(groups: Sequence[Sequence[Example]], are_classes: bool) -> Counter[str]:
    """Counts the groups that have each class. An answer that only one has is a class if there are few such.

    Where there are many, as among codes and totals, keeping them all in training would leave only easy rows to score.
    """
    counts = Counter(label for group in groups for label in _labels(group))
    recurring = Counter({label: count for label, count in counts.items() if count > 1})
    has_few_others = len(counts) - len(recurring) <= min(counts.total() / 2, max(counts.total() / 5, 5))
    return counts if are_classes or has_few_others else recurring
