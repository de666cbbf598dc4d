"""The pages of a PDF or a TIFF, each of which is a picture."""

from dataclasses import dataclass
from typing import IO

import xxhash

from ..errors import RowError
from ..system import limits
from ..system.console import counted
from .image_sources import ImageSource, remembered_digest


@dataclass(frozen=True, slots=True)
class Pages(ImageSource):
    """Counted from 1, as in `file.pdf#page=2` and `file.pdf#page=2-4`."""

    document: ImageSource
    first: int
    last: int

    @property
    def name(self) -> str:
        return f"{self.document.name}#page={self.first}" + (f"-{self.last}" if self.last != self.first else "")

    @property
    def files(self) -> tuple[ImageSource, ...]:
        return (self.document,)

    def open(self) -> IO[bytes]:
        return self.document.open()

    def stamp(self) -> str:
        return f"{self.document.stamp()} pages {self.first} to {self.last}"

    def content_digest(self) -> str:
        """A first page is the same picture as a document of that page alone."""
        whole = remembered_digest(self.document, self.document.stamp())
        return whole if self.first == 1 else xxhash.xxh3_128_hexdigest(f"{whole} {self.first}".encode())


def first_page(source: ImageSource) -> int:
    return source.first if isinstance(source, Pages) else 1


def chosen_pages(source: ImageSource, total: int) -> int:
    """How many `source` names, of a file that has `total`."""
    name, count = source.files[0].name, total
    if isinstance(source, Pages):
        if not 1 <= source.first <= source.last <= total:
            cause = f"{source.name} is asked for, but the file has {counted(total, 'page')}"
            raise RowError("missing page", cause, f"give pages from 1 to {total}, the lower number first")
        count = source.last - source.first + 1
    if count > limits.MAX_PAGES:
        cause = f"{source.name} has {count:,} pages, and the limit is {limits.MAX_PAGES:,}"
        raise RowError("document too large", cause, f"choose some, as in {name}#page=1-10")
    return count


def each_page(source: ImageSource, count: int) -> list[ImageSource]:
    first = first_page(source)
    return [Pages(source.files[0], number, number) for number in range(first, first + count)]
