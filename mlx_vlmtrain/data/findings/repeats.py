"""Rows that repeat or contradict each other, and what validation shares with training."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ...system.console import counted
from ..example import Example
from ..media.videos import VideoFile
from ..plan import content_key
from .lookalikes import MOST_COMPARED, lookalikes


def warnings(train: Sequence[Example], validation: Sequence[Example]) -> list[str]:
    found = (*_duplicates(train, validation), _conflicts([*train, *validation]), *_shared_images(train, validation))
    return list(filter(None, found))


def _duplicates(train: Sequence[Example], validation: Sequence[Example]) -> list[str]:
    found, repeats = [], []
    seen: dict[str, Example] = {}
    for example in train:
        first = seen.setdefault(content_key(example), example)
        if first is not example:
            repeats.append(f"{example.conversation.where} repeats {first.conversation.where}")
    if repeats:
        found.append(f"{counted(len(repeats), 'duplicate row')}, kept: {repeats[0]}.")
    leaked = [example for example in validation if content_key(example) in seen]
    if leaked:
        found.append(
            f"{counted(len(leaked), 'row')} in both training and validation, kept: validation "
            f"{leaked[0].conversation.where} repeats {seen[content_key(leaked[0])].conversation.where}."
        )
    return found


def _conflicts(examples: Sequence[Example]) -> str | None:
    """Pairs are left out: it is their nature to rank several answers."""
    seen: dict[Hashable, Example] = {}
    clashes = []
    for example in examples:
        row = example.conversation
        if row.rejected is None and example.images:
            asked = tuple(
                [turn.text.strip() for turn in row.turns[:-1]] + [image.info.digest for image in example.images]
            )
            first = seen.setdefault(asked, example).conversation
            if first is not row and row.turns[-1].text.strip() not in (
                first.turns[-1].text.strip(),
                *first.other_answers,
            ):
                clashes.append((first, row))
    if not clashes:
        return None
    one, other = (f"{row.where} has {row.turns[-1].text.strip()[:40]!r}" for row in clashes[0])
    rows = counted(len(clashes), "row")
    return f"{rows} with the same picture and question as another but a different answer, kept: {one}, and {other}."


def _shared_images(train: Sequence[Example], validation: Sequence[Example]) -> list[str]:
    trained, held = ({i.info.digest: i for example in rows for i in example.images} for rows in (train, validation))
    same = [image.source.name for digest, image in held.items() if digest in trained]
    alike = lookalikes([image for digest, image in held.items() if digest not in trained], list(trained.values()))
    found = [f"{counted(len(same), 'image')} in both training and validation, kept, such as {same[0]}."] if same else []
    parts = [
        [image.source for image in side.values() if isinstance(image.source, VideoFile)] for side in (held, trained)
    ]
    by_file = defaultdict(list)
    for part in parts[1]:
        by_file[part.file].append(part)
    shared = [
        part.name
        for part in parts[0]
        if any(part.name != other.name and part.overlaps(other) for other in by_file[part.file])
    ]
    if shared:
        found.append(
            f"{counted(len(shared), 'clip')} in validation with frames of a training clip, kept, such as {shared[0]}."
        )
    if alike:
        count = f"{'At least ' * (len(alike) == MOST_COMPARED)}{counted(len(alike), 'image')}"
        copy, original = (image.source.name for image in alike[0])
        found.append(
            f"{count} in both training and validation as re-saved or resized copies, kept: "
            f"{copy} looks like {original}."
        )
    return [f"{text} Validation will look better than it is." for text in found]
