"""Has the one resumable loop over rows, which `predict`, `evaluate` and `audit` share."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any, TypeVar

from ..system.journal import Journal

Row = TypeVar("Row")
Request = TypeVar("Request")


def resumable(
    rows: Iterable[tuple[Row, Mapping[str, Request]]],
    compute: Callable[[list[Request]], Generator[tuple[int, Any], None, None]],
    journal: Journal,
    chunk_size: int,
) -> Iterator[tuple[Row, list[Any]]]:
    """Yields each row, in order, with the results of its requests. Those that the journal has are not computed again.

    A row comes with its requests under their keys in the journal, and may have none. `compute` is given the new
    requests of a chunk of rows. It yields the index and the result of each, in any order. Each result is journaled
    as it comes, so a kill loses only those in progress, and only one chunk is in memory at a time.
    """
    rows = iter(rows)
    while chunk := list(islice(rows, chunk_size)):
        new = {key: request for _, own in chunk for key, request in own.items() if journal.get(key) is None}
        keys = list(new)
        with closing(compute(list(new.values()))) as results:
            for row, requests in chunk:
                while any(journal.get(key) is None for key in requests):  # later rows may end first
                    index, result = next(results)
                    journal.put(keys[index], result)
                yield row, [journal.get(key) for key in requests]
