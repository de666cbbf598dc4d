"""Copies of a picture that were saved again or resized. Thumbprints nominate pairs, and their pixels decide."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from ..errors import RowError
from ..media.images import ImageInfo, ImageSource
from ..media.opening import open_image

_COMPARED_AT_ONCE = 100  # pairs, the nearest first, until so many hold no copy: pages of one form all look alike
_THUMBPRINT_DISTANCE = 4  # root mean square, in levels of 255
_ASPECT_SLACK = 0.03
_COMPARED_SIDE = 1024
_PIXEL_DISTANCE = 28  # anywhere, after a blur. Another digit on a page differs by more, and JPEG's noise by less
_HELD_AT_ONCE = 64


class Picture(NamedTuple):
    source: ImageSource
    info: ImageInfo


def copies_among(held: Sequence[Picture], trained: Sequence[Picture]) -> set[str]:
    """Returns the digests of those in `held` that are copies of one in `trained`."""
    if not held or not trained:
        return set()
    (ours, our_shapes), (theirs, their_shapes) = _prints(held), _prints(trained)
    their_squares = np.square(theirs).sum(axis=1)
    nominated = []
    for start in range(0, len(held), _HELD_AT_ONCE):
        own, shapes = ours[start : start + _HELD_AT_ONCE], our_shapes[start : start + _HELD_AT_ONCE, None]
        squares = np.square(own).sum(axis=1)[:, None] + their_squares - 2 * own @ theirs.T  # (own, trained)
        squares[np.abs(shapes - their_shapes) > _ASPECT_SLACK] = np.inf
        nominated += [(row.min(), start + index, row.argmin()) for index, row in enumerate(squares)]
    near = [item for item in sorted(nominated) if item[0] <= _THUMBPRINT_DISTANCE**2 * ours.shape[1]]
    copies: set[str] = set()
    with ThreadPoolExecutor(2) as pool:
        for start in range(0, len(near), _COMPARED_AT_ONCE):
            pairs = [(held[first], trained[second]) for _, first, second in near[start : start + _COMPARED_AT_ONCE]]
            found = {pair[0].info.digest for pair, is_copy in zip(pairs, pool.map(_are_copies, pairs)) if is_copy}
            if not found:
                break
            copies |= found
    return copies


def _prints(images: Sequence[Picture]) -> tuple[np.ndarray, np.ndarray]:
    """The thumbprints, and the logarithm of each aspect."""
    values = np.frombuffer(b"".join(image.info.thumbprint for image in images), np.uint8).reshape(len(images), -1)
    return values.astype(np.float32) - 128, np.log([image.info.width / image.info.height for image in images])


def _are_copies(pair: tuple[Picture, Picture]) -> bool:
    width, height = min((image.info.width, image.info.height) for image in pair)
    scale = min(_COMPARED_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    try:
        first, second = (_blurred(picture.source, size) for picture in pair)
    except RowError:  # an earlier run's picture may be gone
        return False
    # Two plain or faint pictures are close without one being made from the other.
    return bool(np.abs(first - second).max() <= min(_PIXEL_DISTANCE, np.ptp(first) // 3 - 1))


def _blurred(source: ImageSource, size: tuple[int, int]) -> np.ndarray:
    grey = open_image(source, size).convert("L").resize(size, Image.Resampling.BILINEAR)
    return np.asarray(grey.filter(ImageFilter.GaussianBlur(1.5)), int)
