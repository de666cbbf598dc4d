"""What people should hear about their data before they spend an evening on it. Nothing here changes a row."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ..data.batch_sampler import content_key
from ..data.example import Example, PlacedImage
from ..data.example_builder import ExampleBuilder
from ..data.image_processor import Geometry, ImageProcessor
from ..ingest.columns import listed
from ..media.opening import open_image
from ..system.console import counted
from .hold_out import is_class_name
from .splits import Part, Splits

# JOINED: The classes of data whose answers are a few labels, or boxes.

_ROWS_A_CLASS = 3  # on average; with fewer, the answers are free text


def count_classes(splits: Splits) -> tuple[dict[str, int], list[str]]:
    """How many training rows or boxes each class has, the commonest first, and warnings."""
    counts: Counter[str] = Counter()
    warnings = []
    for part in splits.parts:
        rows = splits.validation if len(splits.parts) == 1 else [splits.validation[row] for row in part.validation]
        examples = [splits.train[row] for row in part.train.rows]
        trained, held = _labels(examples), _labels(rows)
        if not _are_classes(part, examples, trained + held):
            continue
        counts += trained
        unchecked = [name for name, _ in reversed(trained.most_common()) if name not in held]
        if unchecked and rows:
            warnings.append(
                f"No validation row for {_some(unchecked)}, so nothing will show whether that was learned: "
                f"{listed(unchecked[:5])}. Give --val-data, or a larger --val-fraction."
            )
        unlearned = [name for name in held if name not in trained]
        if unlearned:
            warnings.append(f"No training row for {_some(unlearned)} that validation has: {listed(unlearned[:5])}.")
    return dict(counts.most_common()), warnings


def _labels(examples: Sequence[Example]) -> Counter[str]:
    return Counter(label for example in examples for label in example.conversation.labels)


def _are_classes(part: Part, examples: Sequence[Example], labels: Counter[str]) -> bool:
    has_boxes = all(
        row.annotation and not row.annotation.refs for row in (example.conversation for example in examples)
    )
    return part.is_classes or has_boxes or look_like_classes(labels)


def look_like_classes(answers: Counter[str]) -> bool:
    return all(map(is_class_name, answers)) and 1 < len(answers) <= answers.total() / _ROWS_A_CLASS


def _some(names: Sequence[str]) -> str:
    return f"{len(names):,} class{'es' * (len(names) > 1)}"


# JOINED: Rows that repeat or contradict each other.


def repeat_warnings(train: Sequence[Example], validation: Sequence[Example]) -> list[str]:
    return list(filter(None, (_duplicates(train), _conflicts([*train, *validation]))))


def _duplicates(train: Sequence[Example]) -> str | None:
    repeats = []
    seen: dict[str, Example] = {}
    for example in train:
        first = seen.setdefault(content_key(example), example)
        if first is not example:
            repeats.append(f"{example.conversation.where} repeats {first.conversation.where}")
    return f"{counted(len(repeats), 'duplicate row')}, kept: {repeats[0]}." if repeats else None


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


# JOINED: How far the pictures shrink on their way to the model, and whether their text survives it.

_SHRUNK = 0.9  # of a side; more than rounding to whole patches takes
_SAMPLED = 8  # pictures that are searched for text
LEGIBLE = 8  # pixels from the top of a line's tallest letter to the bottom of its lowest
_STRIPS = 8  # across a page; narrow enough that a slightly tilted line stays clear of the next
_FEWEST_LINES = 20  # over all strips
_LONGEST_SIDE = 3000


def measure_shrinking(images: Sequence[PlacedImage], image_processor: ImageProcessor) -> dict[str, Any]:
    """The number that shrink, with the sizes of the middle one and of the one that shrinks most."""
    shrunk = _shrunk(images, image_processor)

    def sizes(image: PlacedImage) -> dict[str, list[int]]:
        own = image.info.width, image.info.height
        return {"from": list(own), "to": list(image_processor.seen_size(*own, image.geometry))}

    return (
        {"images": len(shrunk), "median": sizes(shrunk[len(shrunk) // 2]), "most": sizes(shrunk[0])} if shrunk else {}
    )


def small_text_warnings(images: Sequence[PlacedImage], example_builder: ExampleBuilder) -> list[str]:
    shrunk = _shrunk(images, example_builder.image_processor)
    sample = shrunk[:: len(shrunk) // _SAMPLED + 1]
    pages = [(image, line_height(open_image(image.source))) for image in sample]
    lost = [
        (image, line)
        for image, line in pages
        if line and line * _scale(image, image.geometry, example_builder.image_processor) < LEGIBLE
    ]
    if not lost:
        return []
    image, line = lost[0]
    budgets = (round(image.geometry.tokens * 1.1**step) for step in range(1, 80))
    geometries = (
        example_builder.geometry(image.info.width, image.info.height, budget, image.size) for budget in budgets
    )
    enough = next(
        (item.tokens for item in geometries if line * _scale(image, item, example_builder.image_processor) >= LEGIBLE),
        None,
    )
    fix = f"Give that page {enough:,} tokens with --max-image-tokens and --max-seq-length, or cut" if enough else "Cut"
    return [
        f"Text becomes too small to read in {len(lost)} of {len(sample)} pictures that were sampled: the lines of "
        f"{image.source.name} shrink from {line:.0f} to "
        f"{line * _scale(image, image.geometry, example_builder.image_processor):.1f} "
        f"pixels high, and about {LEGIBLE} are needed. {fix} the pages into parts."
    ]


def line_height(picture: Image.Image) -> float | None:
    """Of a page's lines of text: bands of ink of about one height, with bare paper between them. None for a photo."""
    step = max(picture.size) // _LONGEST_SIDE + 1
    grey = np.asarray(picture.convert("L").reduce(step), np.int16)
    heights: list[int] = []
    for strip in np.array_split(grey, min(_STRIPS, grey.shape[1]), axis=1):
        paper = np.median(strip, axis=1)
        contrast = np.abs(strip - np.convolve(np.pad(paper, 30, "edge"), np.ones(61) / 61, "valid")[:, None])
        is_inked, is_bare = (contrast > 70).sum(axis=1) > 1, contrast.max(axis=1) < 45
        if is_bare.mean() > 0.1:
            edges = np.flatnonzero(np.diff(is_inked, prepend=False, append=False))
            heights += [height for height in edges[1::2] - edges[::2] if height > 3]  # and not a ruled line
    if len(heights) < _FEWEST_LINES:
        return None
    low, middle, high = np.percentile(heights, [25, 60, 75])
    return float(middle * step) if high < 1.7 * low else None


def _shrunk(images: Sequence[PlacedImage], image_processor: ImageProcessor) -> list[PlacedImage]:
    """Those that shrink most come first."""
    scales = [_scale(image, image.geometry, image_processor) for image in images]
    return [images[index] for index in np.argsort(scales, kind="stable") if scales[index] < _SHRUNK]


def _scale(image: PlacedImage, geometry: Geometry, image_processor: ImageProcessor) -> float:
    width, height = image_processor.seen_size(image.info.width, image.info.height, geometry)
    return min(width / image.info.width, height / image.info.height)
