"""This module defines a view, which is a picture zoomed, turned, moved or lit a little differently.

No view mirrors a picture or changes its hues, since an answer may rest on left and right, or on colour.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from .boxes import Corners


class View(NamedTuple):
    """Zooms and turns a picture about its centre, and then moves it. Its `repr` is in the keys of stored features."""

    zoom: float = 1.0
    degrees: float = 0.0
    right: float = 0.0  # in fractions of the picture's sides
    down: float = 0.0
    brightness: float = 1.0
    contrast: float = 1.0

    def of(self, picture: Image.Image, seen_size: tuple[int, int]) -> Image.Image:
        """Returns this view of a picture. What it uncovers gets the colour of the picture's border."""
        factor = math.ceil(min(seen / own for seen, own in zip(seen_size, picture.size)))
        if factor > 1:  # moving a small picture by part of a pixel would blur it
            picture = picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.LANCZOS)
        pixels, size = np.asarray(picture), np.array(picture.size)
        border = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
        # Pillow asks where each pixel of the result comes from, which is the inverse of the move.
        cos, sin = math.cos(math.radians(self.degrees)), math.sin(math.radians(self.degrees))
        inverse = np.array([[cos, sin], [-sin, cos]]) / self.zoom
        offset = size / 2 - inverse @ (size * (0.5 + self.right, 0.5 + self.down))
        matrix, fill = np.column_stack([inverse, offset]).ravel().tolist(), tuple(border.astype(int).tolist())
        picture = picture.transform(picture.size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, 1, fill)
        return ImageEnhance.Contrast(ImageEnhance.Brightness(picture).enhance(self.brightness)).enhance(self.contrast)

    def moved(self, corners: Corners) -> Corners:
        """Returns where a box or a point lies in this view, in fractions. A turned box would be no box."""
        assert not self.degrees
        shifts = (self.right, self.down) * 2
        x0, y0, x1, y1 = (0.5 + (value - 0.5) * self.zoom + shift for value, shift in zip(corners, shifts))
        return x0, y0, x1, y1
