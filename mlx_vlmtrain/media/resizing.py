"""This module resizes as PyTorch does with antialiasing. Pillow has the same filters, but rounds them otherwise."""

from collections.abc import Callable

import numpy as np
from PIL import Image

BLOCK = 32  # one matrix product makes this many outputs, from the few inputs that they reach


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, far * (distance < 2))


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)


# This maps Pillow's number for a filter to its shape and its radius.
FILTERS: dict[int, tuple[Callable[[np.ndarray], np.ndarray], int]] = {
    Image.Resampling.BILINEAR: (_triangle, 1),
    Image.Resampling.BICUBIC: (_cubic, 2),
    Image.Resampling.LANCZOS: (_lanczos, 3),
}


def weights(inputs: int, outputs: int, resample: int, rows: range, columns: range) -> np.ndarray:
    """Returns these rows and columns of the (outputs, inputs) matrix that resizes one axis.

    `columns` must hold every input that the rows reach, since each row is normalized over them.
    """
    shape, _ = FILTERS[resample]
    step = inputs / outputs
    offsets = np.array(columns) + 0.5 - (np.array(rows)[:, None] + 0.5) * step
    values = shape(np.abs(offsets) / max(step, 1))
    return values / values.sum(axis=1, keepdims=True)


def resized(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    planes = np.asarray(image).transpose(2, 0, 1)  # (3, height, width)
    planes = _along_rows(planes, width, resample).swapaxes(1, 2)
    return Image.fromarray(_along_rows(planes, height, resample).transpose(2, 1, 0))


def _along_rows(planes: np.ndarray, outputs: int, resample: int) -> np.ndarray:
    """Resizes (3, lines, inputs) to (3, lines, outputs), as a product with a banded matrix, a block at a time."""
    inputs = planes.shape[-1]
    if inputs == outputs:
        return planes
    step = inputs / outputs
    reach = FILTERS[resample][1] * max(step, 1)
    size = max(min(BLOCK, int(BLOCK**2 / step)), 1)  # a steep reduction must not widen much of the image at once
    blocks = []
    for start in range(0, outputs, size):
        rows = range(start, min(start + size, outputs))
        columns = range(max(int(start * step - reach), 0), min(int(rows.stop * step + reach) + 1, inputs))
        blocks.append((rows, columns, weights(inputs, outputs, resample, rows, columns)))

    # PyTorch holds the weights in 16-bit integers, with as many binary places as the largest leaves room for.
    largest = max(matrix.max() for *_, matrix in blocks)
    unit = 2 ** next((places for places in range(22) if largest * 2 ** (places + 1) + 0.5 >= 2**15), 22)
    result = np.empty((*planes.shape[:-1], outputs), np.uint8)
    for rows, columns, matrix in blocks:
        rounded = np.trunc(matrix * unit + np.copysign(0.5, matrix)) / unit
        sums = planes[..., columns.start : columns.stop].astype(np.float64) @ rounded.T  # float64 is exact here
        result[..., rows.start : rows.stop] = (sums + 0.5).clip(0, 255)
    return result
