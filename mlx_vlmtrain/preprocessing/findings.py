"""This module finds what people should hear about their data before they train on it. It changes no row.

It counts classes, finds rows that repeat or contradict each other, and checks that text survives shrinking.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.batch_sampler import content_key
from ..data.conversation import Conversation
from ..data.example import Example, PlacedImage
from ..data.example_builder import ExampleBuilder
from ..data.image_processor import Geometry, ImageProcessor
from ..ingest.columns import listed
from ..media.image_index import ImageIndex
from ..media.opening import open_image
from ..media.threads import THREADS, room_to_decode
from ..system.console import counted
from .splits import Part, Splits, is_class_name

_ROWS_PER_CLASS = 3  # on average; with fewer, the answers are free text
_SHRUNK_BELOW = 0.9  # of a side; more than rounding to whole patches takes
_SAMPLED_PICTURES = 8  # pictures that are searched for text
LEGIBLE = 8  # pixels from the top of a line's tallest letter to the bottom of its lowest
_STRIPS = 8  # across a page; narrow enough that a slightly tilted line stays clear of the next
_FEWEST_LINES = 20  # over all strips
_LONGEST_SIDE = 3000


def count_classes(splits: Splits) -> tuple[dict[str, int], list[str]]:
    """Returns how many training rows or boxes each class has, the commonest first, and warnings about them."""
    counts: Counter[str] = Counter()
    warnings = []
    for part in splits.parts:
        validation = splits.validation if len(splits.parts) == 1 else [splits.validation[i] for i in part.validation]
        examples = [splits.train[i] for i in part.train.rows]
        trained, held = _labels(examples), _labels(validation)
        if not _are_classes(part, examples, trained + held):
            continue
        counts += trained
        unvalidated = [name for name, _ in reversed(trained.most_common()) if name not in held]
        if unvalidated and validation:
            warnings.append(
                f"No validation row for {_class_count(unvalidated)}, so nothing will show whether that was learned: "
                f"{listed(unvalidated)}. Give --val-data, or a larger --val-fraction."
            )
        unlearned = [name for name in held if name not in trained]
        if unlearned:
            warnings.append(f"No training row for {_class_count(unlearned)} that validation has: {listed(unlearned)}.")
    return dict(counts.most_common()), warnings


def _labels(examples: Sequence[Example]) -> Counter[str]:
    return Counter(label for example in examples for label in example.conversation.labels)


def _are_classes(part: Part, examples: Sequence[Example], labels: Counter[str]) -> bool:
    annotations = (example.conversation.annotation for example in examples)
    has_boxes = all(annotation and not annotation.refs for annotation in annotations)
    return part.is_classes or has_boxes or look_like_classes(labels)


def look_like_classes(answers: Counter[str]) -> bool:
    return all(map(is_class_name, answers)) and 1 < len(answers) <= answers.total() / _ROWS_PER_CLASS


def _class_count(names: Sequence[str]) -> str:
    return f"{len(names):,} class{'es' * (len(names) > 1)}"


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
    """Warns of rows that answer one question differently. Preference pairs are meant to, and are left out."""
    seen: dict[Hashable, Conversation] = {}
    clashes = []
    for example in examples:
        row = example.conversation
        if row.rejected is None and example.images:
            asked = (*(turn.text.strip() for turn in row.turns[:-1]), *(image.info.digest for image in example.images))
            first = seen.setdefault(asked, row)
            if _answer(row) not in (_answer(first), *first.other_answers):
                clashes.append((first, row))
    if not clashes:
        return None
    one, other = (f"{row.where} has {_answer(row)[:40]!r}" for row in clashes[0])
    rows = counted(len(clashes), "row")
    return f"{rows} with the same picture and question as another but a different answer, kept: {one}, and {other}."


def _answer(row: Conversation) -> str:
    return row.turns[-1].text.strip()


def measure_shrinking(images: Sequence[PlacedImage], image_processor: ImageProcessor) -> dict[str, Any]:
    """Returns how many images shrink, with the sizes of the median one and of the one that shrinks most."""
    shrunk = _shrunk(images, image_processor)
    if not shrunk:
        return {}

    def sizes(image: PlacedImage) -> dict[str, list[int]]:
        own = image.info.width, image.info.height
        return {"from": list(own), "to": list(image_processor.seen_size(*own, image.geometry))}

    return {"images": len(shrunk), "median": sizes(shrunk[len(shrunk) // 2]), "most": sizes(shrunk[0])}


def small_text_warnings(
    images: Sequence[PlacedImage], example_builder: ExampleBuilder, cache_dir: Path | None
) -> list[str]:
    """Warns if a sample of the shrunk images has text that becomes illegible, and finds a budget that keeps it."""
    processor = example_builder.image_processor
    shrunk = _shrunk(images, processor)
    sample = shrunk[:: len(shrunk) // _SAMPLED_PICTURES + 1]
    pages = zip(sample, _line_heights(sample, cache_dir)) if sample else ()
    lost = [(page, line) for page, line in pages if line and line * _scale(page, page.geometry, processor) < LEGIBLE]
    if not lost:
        return []
    image, line = lost[0]
    budgets = (round(image.geometry.tokens * 1.1**step) for step in range(1, 80))
    larger = (example_builder.geometry(image.info.width, image.info.height, budget, image.size) for budget in budgets)
    enough = next((item.tokens for item in larger if line * _scale(image, item, processor) >= LEGIBLE), None)
    fix = f"Give that page {enough:,} tokens with --max-image-tokens and --max-seq-length, or cut" if enough else "Cut"
    return [
        f"Text becomes too small to read in {len(lost)} of {len(sample)} pictures that were sampled: the lines of "
        f"{image.source.name} shrink from {line:.0f} to {line * _scale(image, image.geometry, processor):.1f} "
        f"pixels high, and about {LEGIBLE} are needed. {fix} the pages into parts."
    ]


def _line_heights(images: Sequence[PlacedImage], cache_dir: Path | None) -> list[float | None]:
    index = ImageIndex(cache_dir)

    def measure(image: PlacedImage) -> float | None:
        with room_to_decode(image.info.width * image.info.height):
            return index.fact("line height", [image.source], lambda: line_height(open_image(image.source)))

    with ThreadPoolExecutor(THREADS) as pool:
        heights = list(pool.map(measure, images))
    index.save()
    return heights


def line_height(picture: Image.Image) -> float | None:
    """Returns the height in pixels of a page's lines of text, or None for a picture that is no page of text.

    It cuts the page into vertical strips, and looks in each for bands of ink with bare paper between them. They are
    lines of text if there are many, of about one height.
    """
    step = max(picture.size) // _LONGEST_SIDE + 1
    grey = np.asarray(picture.convert("L").reduce(step), np.int16)
    heights: list[int] = []
    for strip in np.array_split(grey, min(_STRIPS, grey.shape[1]), axis=1):
        paper = np.median(strip, axis=1)  # (height,)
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
    """Returns the images that shrink, with those that shrink most first."""
    scales = [_scale(image, image.geometry, image_processor) for image in images]
    return [images[index] for index in np.argsort(scales, kind="stable") if scales[index] < _SHRUNK_BELOW]


def _scale(image: PlacedImage, geometry: Geometry, image_processor: ImageProcessor) -> float:
    width, height = image_processor.seen_size(image.info.width, image.info.height, geometry)
    return min(width / image.info.width, height / image.info.height)
