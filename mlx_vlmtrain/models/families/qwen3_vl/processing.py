"""From Qwen3-VL on, each pair of frames is placed as an image, after its time in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....data.video_processor import Clip, VideoGeometry
from ..qwen2_vl.processing import PairVideoProcessor


class StampedVideoProcessor(PairVideoProcessor):
    stored_name = "StampedFilming"
    template_text = "<|vision_start|><|video_pad|><|vision_end|>"  # each pair has marks of its own
    defaults: dict[str, Any] = {  # noqa: RUF012
        "size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
        **{"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }

    def choose(self, clip: Clip, wanted: float) -> Sequence[int]:
        """From the first frame to the last."""
        return np.linspace(0, clip.frames - 1, int(wanted)).round().tolist()

    def pixel_limits(self, frames: int) -> tuple[float, float]:
        """Its limits are for the whole video."""
        least, most = super().pixel_limits(frames)
        frames += -frames % self.pair
        return least / frames, most / frames

    def size_settings(self, budget: int, most_pairs: int) -> dict[str, Any]:
        least, most = super().pixel_limits(1)
        most = min(most, budget * self.pair * self.image_processor.side**2)
        return {"size": {"shortest_edge": min(least, most), "longest_edge": most}}

    def moments(self, pairs: int, sampled_fps: float) -> Sequence[int]:
        return ()

    def markup(self, video_geometry: VideoGeometry) -> str:
        pairs = (
            video_geometry.times[start : start + self.pair] for start in range(0, len(video_geometry.frames), self.pair)
        )
        token = self.image_processor.image_token
        return "".join(f"<{(own[0] + own[-1]) / 2:.1f} seconds><|vision_start|>{token}<|vision_end|>" for own in pairs)
