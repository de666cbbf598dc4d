"""How far the pictures shrink on their way to the model, and whether their text survives it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ..encode import Encoder
from ..example import PlacedImage
from ..imaging import Geometry, Imaging
from ..media.opening import open_image

_SHRUNK = 0.9  # of a side; more than rounding to whole patches takes
_SAMPLED = 8  # pictures that are searched for text
LEGIBLE = 8  # pixels from the top of a line's tallest letter to the bottom of its lowest
_STRIPS = 8  # across a page; narrow enough that a slightly tilted line stays clear of the next
_FEWEST_LINES = 20  # over all strips
_LONGEST_SIDE = 3000


def survey(images: Sequence[PlacedImage], imaging: Imaging) -> dict[str, Any]:
    """The number that shrink, with the sizes of the middle one and of the one that shrinks most."""
    shrunk = _shrunk(images, imaging)

    def sizes(image: PlacedImage) -> dict[str, list[int]]:
        own = image.info.width, image.info.height
        return {"from": list(own), "to": list(imaging.seen_size(*own, image.geometry))}

    return (
        {"images": len(shrunk), "median": sizes(shrunk[len(shrunk) // 2]), "most": sizes(shrunk[0])} if shrunk else {}
    )


def small_text(images: Sequence[PlacedImage], encoder: Encoder) -> list[str]:
    shrunk = _shrunk(images, encoder.imaging)
    sample = shrunk[:: len(shrunk) // _SAMPLED + 1]
    pages = [(image, line_height(open_image(image.source))) for image in sample]
    lost = [
        (image, line)
        for image, line in pages
        if line and line * _scale(image, image.geometry, encoder.imaging) < LEGIBLE
    ]
    if not lost:
        return []
    image, line = lost[0]
    budgets = (round(image.geometry.tokens * 1.1**step) for step in range(1, 80))
    geometries = (encoder.geometry(image.info.width, image.info.height, budget, image.size) for budget in budgets)
    enough = next((item.tokens for item in geometries if line * _scale(image, item, encoder.imaging) >= LEGIBLE), None)
    fix = f"Give that page {enough:,} tokens with --max-image-tokens and --max-seq-length, or cut" if enough else "Cut"
    return [
        f"Text becomes too small to read in {len(lost)} of {len(sample)} pictures that were sampled: the lines of "
        f"{image.source.name} shrink from {line:.0f} to {line * _scale(image, image.geometry, encoder.imaging):.1f} "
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


def _shrunk(images: Sequence[PlacedImage], imaging: Imaging) -> list[PlacedImage]:
    """Those that shrink most come first."""
    scales = [_scale(image, image.geometry, imaging) for image in images]
    return [images[index] for index in np.argsort(scales, kind="stable") if scales[index] < _SHRUNK]


def _scale(image: PlacedImage, geometry: Geometry, imaging: Imaging) -> float:
    width, height = imaging.seen_size(image.info.width, image.info.height, geometry)
    return min(width / image.info.width, height / image.info.height)
