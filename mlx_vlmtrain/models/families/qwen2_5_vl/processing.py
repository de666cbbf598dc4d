"""Qwen2.5-VL writes boxes as JSON, in pixels of the resized image."""

from collections.abc import Sequence

import numpy as np

from ....data.boxes import BoxStyle
from ....data.image_processor import Geometry
from ..qwen2_vl.processing import PairVideoProcessor


class PixelBoxes(BoxStyle):
    in_pixels = True

    def extent(self, geometry: Geometry) -> tuple[int, int]:
        (crop,) = geometry.crops
        return crop.width, crop.height


# JOINED: Qwen2.5-VL's time axis counts seconds, and not pairs of frames.


class TimedVideoProcessor(PairVideoProcessor):
    stored_name = "TimedFilming"

    def moments(self, pairs: int, sampled_fps: float) -> Sequence[int]:
        # In float32, as the model was trained: the rounding can move a pair by one.
        step = np.float32(self._vision.tokens_per_second) * np.float32(self.pair / sampled_fps)
        return (np.arange(pairs, dtype=np.float32) * step).astype(int).tolist()
