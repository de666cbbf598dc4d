"""Rows with their images checked, and each document replaced by its pages."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ..errors import RowError
from .conversation import BadRow, Conversation
from .media.documents import each_page
from .media.image_index import inspections
from .media.images import ImageInfo, ImageSource


class Inspected(NamedTuple):
    row: Conversation
    infos: dict[ImageSource, ImageInfo]
    faults: list[RowError]

    def sound(self) -> tuple[Conversation, dict[ImageSource, ImageInfo]]:
        """For callers to whom its first fault is enough."""
        if self.faults:
            raise self.faults[0].with_traceback(None)
        return self.row, self.infos


Inspect = Callable[[Sequence[Conversation | BadRow]], Generator[Inspected | BadRow, None, None]]


def inspected(
    rows: Sequence[Conversation | BadRow], cache_dir: Path | None, later_pages: bool = True
) -> Generator[Inspected | BadRow, None, None]:
    """The images of later rows are decoded while the caller works on this one."""
    known: dict[ImageSource, ImageInfo | RowError] = {}
    sources = (image for row in rows if isinstance(row, Conversation) for image in row.images)
    with closing(inspections(sources, cache_dir, later_pages)) as outcomes:
        for row in rows:
            if isinstance(row, BadRow):
                yield row
                continue
            own = dict.fromkeys(row.images)
            known.update(next(outcomes) for image in own if image not in known)
            yield _with_pages(row, {image: known[image] for image in own})


def _with_pages(row: Conversation, outcomes: dict[ImageSource, ImageInfo | RowError]) -> Inspected:
    infos = {image: info for image, info in outcomes.items() if isinstance(info, ImageInfo)}
    pages = {image: each_page(image, info.pages) for image, info in infos.items() if info.each_page}
    for document, own in pages.items():
        infos.update(zip(own, infos.pop(document).each_page))
    if pages:
        row = row.with_images(pages.get(image, [image]) for image in row.images)
    return Inspected(row, infos, [fault for fault in outcomes.values() if isinstance(fault, RowError)])


def page_by_page(rows: Sequence[Conversation | BadRow], cache_dir: Path | None) -> Iterator[Conversation | BadRow]:
    """A row for each page of a row's document. Its other images stay with every page."""
    for row, found in zip(rows, inspected(rows, cache_dir)):
        if isinstance(row, BadRow) or isinstance(found, BadRow) or found.faults:
            yield row
            continue
        documents = [image for image in row.images if image not in found.infos]
        if len(documents) > 1:
            cause = f"the row has {len(documents)} documents of several pages, so --per-page cannot tell which to turn"
            yield BadRow(row.where, "several documents", cause, "give each its own row, or choose pages with #page=")
        elif documents:
            for page in each_page(documents[0], len(found.row.images) - len(row.images) + 1):
                yield row.with_images([page if image == documents[0] else image] for image in row.images)
        else:
            yield row
