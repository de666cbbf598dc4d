"""Decides which of the data's own answers become labels, and on which side of the split."""

from collections.abc import Mapping
from contextlib import suppress

from ..adapters.adapter_file import AdapterMetadata
from ..errors import RowError
from ..inference.constraints import OutputConstraint
from ..preprocessing.trained_on import TrainedOn
from .items import Data, Existing, Item
from .task import Task


def are_labels(data: Data, given: OutputConstraint, stored: Task | None, metadata: AdapterMetadata) -> bool:
    """Tells whether the data's answers count. Folders' names do not, if other answers are known to be wanted."""
    if not data.are_classes:
        return True
    names = {own.answer for own in data.existing.values()}
    classes = given.choices or (stored and stored.classes) or metadata.classes
    if given.schema or (stored and stored.kind == "fields") or (metadata.question and not classes):
        return False
    names |= set(map(stored.renamed, names)) if stored else set()
    return not classes or not names.isdisjoint(classes)


def trained_items(data: Data, known: TrainedOn) -> set[int]:
    """Returns the items that an adapter trained on, by their paths. Scoring finds any that have moved, by content."""
    trained = {path for own in known.originals.values() for path in data.keys.paths(own.source.files)}
    files = ([file for image in item.images for file in image.files] for item in data.items if trained)
    return {index for index, own in enumerate(files) if not trained.isdisjoint(data.keys.paths(own))}


def adopted_labels(data: Data, new: Mapping[str, Existing], known: TrainedOn) -> dict[str, tuple[str, str | None]]:
    """Returns the answer and the split of each. With a split of None, the page's random share decides."""
    has_validation = any(own.split == "validation" for own in data.existing.values())
    items, found = {item.key: item for item in data.items}, {}
    for key in filter(items.__contains__, new):
        split = None if new[key].split == "train" and not has_validation else new[key].split
        found[key] = new[key].answer, "validation" if not split and _was_held_out(items[key], known) else split
    return found


def _was_held_out(item: Item, known: TrainedOn) -> bool:
    with suppress(RowError):
        return bool(known.held_out) and all(image.content_digest() in known.held_out for image in item.images)
    return False
