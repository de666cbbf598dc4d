"""Copies of a picture that were saved again or resized. Thumbprints nominate pairs, and their pixels decide."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageFilter

from ..example import PlacedImage
from ..media.opening import open_image

MOST_COMPARED = 100  # pairs, the nearest first: pages of one form all look alike from afar
_THUMBPRINT_DISTANCE = 4  # root mean square, in levels of 255
_ASPECT_SLACK = 0.03
_COMPARED_SIDE = 1024
_PIXEL_DISTANCE = (
    28  # at any one place, after a blur. Another digit on a page differs by more, and JPEG's noise by less
)
_HELD_AT_ONCE = 64


def lookalikes(held: Sequence[PlacedImage], trained: Sequence[PlacedImage]) -> list[tuple[PlacedImage, PlacedImage]]:
    """Each of `held` that is a copy, with its original."""
    held, trained = ([image for image in side if not image.is_video] for side in (held, trained))
    if not held or not trained:
        return []
    (ours, our_shapes), (theirs, their_shapes) = _prints(held), _prints(trained)
    their_squares = np.square(theirs).sum(axis=1)
    nominated = []
    for start in range(0, len(held), _HELD_AT_ONCE):
        own, shapes = ours[start : start + _HELD_AT_ONCE], our_shapes[start : start + _HELD_AT_ONCE, None]
        squares = np.square(own).sum(axis=1)[:, None] + their_squares - 2 * own @ theirs.T  # (own, trained)
        squares[np.abs(shapes - their_shapes) > _ASPECT_SLACK] = np.inf
        nominated += [(row.min(), start + index, row.argmin()) for index, row in enumerate(squares)]
    near = [item for item in sorted(nominated) if item[0] <= _THUMBPRINT_DISTANCE**2 * ours.shape[1]]
    pairs = [(held[first], trained[second]) for _, first, second in near[:MOST_COMPARED]]
    with ThreadPoolExecutor(2) as pool:
        return [pair for pair, is_copy in zip(pairs, pool.map(_are_copies, pairs)) if is_copy]


def _prints(images: Sequence[PlacedImage]) -> tuple[np.ndarray, np.ndarray]:
    """The thumbprints, and the logarithm of each aspect."""
    values = np.frombuffer(b"".join(image.info.thumbprint for image in images), np.uint8).reshape(len(images), -1)
    return values.astype(np.float32) - 128, np.log([image.info.width / image.info.height for image in images])


def _are_copies(pair: tuple[PlacedImage, PlacedImage]) -> bool:
    width, height = min((image.info.width, image.info.height) for image in pair)
    scale = min(_COMPARED_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    first, second = (
        np.asarray(
            open_image(image.source, size)
            .convert("L")
            .resize(size, Image.Resampling.BILINEAR)
            .filter(ImageFilter.GaussianBlur(1.5)),
            int,
        )
        for image in pair
    )
    return bool(np.abs(first - second).max() <= _PIXEL_DISTANCE)
