"""Qwen2.5-VL's time axis counts seconds, and not pairs of frames."""

from collections.abc import Sequence

import numpy as np

from ..qwen2_vl.filming import PairFilming


class TimedFilming(PairFilming):
    def moments(self, pairs: int, sampled_fps: float) -> Sequence[int]:
        # In float32, as the model was trained: the rounding can move a pair by one.
        step = np.float32(self._vision.tokens_per_second) * np.float32(self.pair / sampled_fps)
        return (np.arange(pairs, dtype=np.float32) * step).astype(int).tolist()
