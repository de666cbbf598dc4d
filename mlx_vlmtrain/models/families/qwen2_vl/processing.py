"""This module prepares images and videos for Qwen2-VL and the families that build on it, and writes its boxes."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ....data.boxes import NUMBER, Box, Corners
from ....data.conversation import Resize
from ....data.image_processor import BoxStyle, Crop, Geometry, ImageProcessor, trimmed
from ....data.video_processor import Clip, VideoGeometry, VideoProcessor
from ....errors import InputError
from ...family import ImageSettings

_REF_OR_BOX = re.compile(
    rf"<\|object_ref_start\|>(.*?)<\|object_ref_end\|>|\({NUMBER},{NUMBER}\)\s*,\s*\({NUMBER},{NUMBER}\)"
    rf"|\({NUMBER},{NUMBER}\)\s*<\|box_end\|>"  # a point
)
WIDEST_ASPECT = 200  # transformers refuses a thinner strip; we squeeze it to this
SmartResize = Callable[[int, int, int, float, float], tuple[int, int]]  # height, width, step, least and most pixels
SMALLEST_PAIR = 64  # tokens in a pair of video frames. A budget that would make frames smaller takes fewer of them


class TokenBoxes(BoxStyle):
    """Marks a phrase and its box with special tokens, and counts from 0 to 1000."""

    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        numbers = self.rounded(corners, geometry)
        pairs = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2]))
        return f"<|box_start|>{pairs}<|box_end|>"

    def write_ref(self, phrase: str) -> str:
        return f"<|object_ref_start|>{phrase}<|object_ref_end|>"

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return "\n".join(self.write_ref(box.label) + self.write_box(box.corners, geometry) for box in boxes)

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        boxes, label = [], ""
        for phrase, *numbers in _REF_OR_BOX.findall(text):
            if any(numbers):  # one phrase may have several boxes
                boxes.append(Box(label, self.fractions(list(filter(None, numbers)), geometry)))
            else:
                label = phrase
        return boxes


class GridImageProcessor(ImageProcessor):
    """Keeps an image's shape, as Qwen does: one crop, with a token for each square of merged patches."""

    takes_any_size = True
    position_axes = 3
    counted_frames = 1  # how many times the processor's limits count each pixel

    def __init__(self, config: Any, settings: ImageSettings, processor: Callable[..., Any], resize: SmartResize):
        values = {key: value for key, value in settings.values.items() if value is not None}
        if "min_pixels" in values.get("size", {}):
            values = {**values.pop("size"), **values}
        super().__init__(processor(**values))
        self._smart_resize, self._settings, self._vision = resize, settings, config.vision_config
        self.side = self._vision.patch_size * self._vision.spatial_merge_size  # pixels a token

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        return self.sized_geometry(width, height, budget, Resize(None, None, None, None))

    def sized_geometry(self, width: int, height: int, budget: int | None, size: Resize) -> Geometry:
        least, most = (self.processor.size[edge] / self.counted_frames for edge in ("shortest_edge", "longest_edge"))
        return self.within(width, height, (least, most), budget, size)

    def within(
        self, width: int, height: int, pixels: tuple[float, float], budget: int | None, size: Resize | None
    ) -> Geometry:
        """Fits an image between the fewest and the most `pixels`, unless its row asks for a `size`."""
        self._check_patches()
        (least, most), size = pixels, size or Resize(None, None, None, None)
        width, height = size.width or width, size.height or height
        width, height = min(width, WIDEST_ASPECT * height), min(height, WIDEST_ASPECT * width)
        if size.width:  # as in Qwen's own tools, a given size is only rounded
            least, most = 1, 4 * max(width, self.side) * max(height, self.side)
        elif size.min_pixels or size.max_pixels:
            most = size.max_pixels or max(most, size.min_pixels or 0)
            least = min(size.min_pixels or least, most)
        down, across = self._grid(width, height, least, most)
        if budget and down * across > budget:
            most = budget * self.side**2
            down, across = trimmed(*self._grid(width, height, min(least, most), most), budget)
        return Geometry((Crop(across * self.side, down * self.side, down * across),))

    def positions(self, is_image: np.ndarray, geometries: Sequence[Geometry]) -> np.ndarray:
        """Returns M-RoPE positions, as (3, tokens).

        Text advances on all three axes. An image spreads over two and a video over three, and text resumes after the
        largest.
        """
        positions = np.empty((3, len(is_image)), np.int32)
        image_slots = np.flatnonzero(is_image)
        done, position = 0, 0  # the first token that has no position yet, and the one that it gets
        for crop, moments in (block for geometry in geometries for block in _blocks(geometry)):
            tokens = crop.tokens * len(moments)
            start, image_slots = image_slots[0], image_slots[tokens:]
            positions[:, done:start] = position + np.arange(start - done)
            position += start - done
            grid = np.indices((len(moments), crop.height // self.side, crop.width // self.side)).reshape(3, -1)
            grid[0] = np.take(moments, grid[0])
            done = start + tokens
            positions[:, start:done] = position + grid
            position += grid.max() + 1
        positions[:, done:] = position + np.arange(len(is_image) - done)
        return positions

    def budget_settings(self, budget: int) -> dict[str, Any]:
        most = min(self.processor.size["longest_edge"], budget * self.side**2 * self.counted_frames)
        least = min(self.processor.size["shortest_edge"], most)
        return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}

    def _grid(self, width: int, height: int, least: float, most: float) -> tuple[int, int]:
        height, width = self._smart_resize(height, width, self.side, least, most)
        return height // self.side, width // self.side

    def _check_patches(self) -> None:
        for ours, towers in (("patch_size", "patch_size"), ("merge_size", "spatial_merge_size")):
            given, needed = getattr(self.processor, ours), getattr(self._vision, towers)
            if given != needed:
                raise InputError(
                    f"{self._settings.file} has {ours} {given}, but {self._settings.config_file} has {towers} "
                    f"{needed}. Set {ours} to {needed}."
                )


def _blocks(geometry: Geometry) -> list[tuple[Crop, tuple[int, ...]]]:
    """Returns each unbroken run of image tokens, as a crop and the times at which one like it is shown."""
    if isinstance(geometry, VideoGeometry) and geometry.moments:
        return [(geometry.crops[0], geometry.moments)]
    return [(crop, (0,)) for crop in geometry.crops]


class QwenImageProcessor(GridImageProcessor):
    image_token = "<|image_pad|>"
    end_of_turn = "<|im_end|>"
    content_tokens = frozenset(
        f"<|{name}_{end}|>" for name in ("box", "quad", "object_ref") for end in ("start", "end")
    )
    markup_tokens = r"<\|(vision|image|video|audio)_(start|end|pad)\|>|<tts_\w+>"

    def __init__(self, config: Any, settings: ImageSettings, box_style: BoxStyle) -> None:
        from transformers import Qwen2VLImageProcessorPil
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        super().__init__(config, settings, Qwen2VLImageProcessorPil, smart_resize)
        self.box_style = box_style


class Qwen2VideoProcessor(VideoProcessor):
    """Takes frames in pairs, as the tower does. All the pairs of a video make one run of tokens."""

    stored_name = "PairFilming"
    template_text = "<|video_pad|>"
    defaults: dict[str, Any] = {"size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2}}  # noqa: RUF012
    image_processor: QwenImageProcessor

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        values = self.defaults | settings.values
        super().__init__(
            QwenImageProcessor(config, settings._replace(values=values), BoxStyle()), config.video_token_id, values
        )
        self._vision, self.pair = config.vision_config, config.vision_config.temporal_patch_size
        self._fewest, self._most = values.get("min_frames", 4), values.get("max_frames", 768)
        self.usual_fps = values.get("fps") or self.usual_fps

    def video_geometry(self, clip: Clip, fps: float | None, budget: int | None, size: Resize | None) -> VideoGeometry:
        frames = self._frames(clip, fps or self.usual_fps, self._most)
        if budget:
            smallest = min(self._sized(clip, len(frames), None, size).tokens, SMALLEST_PAIR)
            pairs = max(budget // smallest, min(budget, 2))
            frames = self._frames(clip, fps or self.usual_fps, min(self._most, pairs * self.pair))
        pairs = -(-len(frames) // self.pair)
        each = self._sized(clip, len(frames), budget and budget // pairs, size)
        return self._video_geometry(
            clip, frames, each, pairs, self.moments(pairs, len(frames) / clip.frames * clip.fps)
        )

    def budget_settings(self, fps: float | None, budget: int) -> dict[str, Any]:
        most = min(self._most, max(budget // SMALLEST_PAIR, 2) * self.pair)
        sampling = {"fps": fps or self.usual_fps, "max_frames": most, "do_sample_frames": True}
        return sampling | self.size_settings(budget, most // self.pair)

    def size_settings(self, budget: int, most_pairs: int) -> dict[str, Any]:
        """Returns the sizes that hold transformers to the budget.

        Its processor shares out 90% of `max_video_tokens`, and gives no frame less than 105% of its least.
        """
        least, most = self.pixel_limits(1)
        least = min(least, int(budget // most_pairs * self.image_processor.side**2 / 1.05))
        sizes = {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}
        return sizes | {"cap_pixels_per_frame": True, "max_video_tokens": -(-budget * 10 // 9)}

    def choose(self, clip: Clip, wanted: float) -> Sequence[int]:
        """Returns about `wanted` frames in whole pairs, each from the start of an equal part of the clip."""
        count = max(int(wanted) // self.pair * self.pair, 1)
        return [int(np.float32(index * (clip.frames / count))) for index in range(count)]

    def pixel_limits(self, frames: int) -> tuple[float, float]:
        """Returns the fewest and the most pixels of each frame, in a video of so many frames."""
        size = self.image_processor.processor.size
        return size["shortest_edge"], size["longest_edge"]

    def moments(self, pairs: int, sampled_fps: float) -> Sequence[int]:
        """Returns each pair's position on the time axis."""
        return range(pairs)

    def markup(self, video_geometry: VideoGeometry) -> str:
        return self.image_processor.image_token * len(video_geometry.crops)

    def pixels(self, frames: Iterable[Image.Image], video_geometry: VideoGeometry) -> list[np.ndarray]:
        """Returns an array of (height, width, frames x 3) for each pair. An odd last frame is repeated."""
        single = super().pixels(frames, video_geometry)
        single += single[-1:] * (-len(single) % self.pair)
        return [
            np.concatenate(single[start : start + self.pair], axis=-1) for start in range(0, len(single), self.pair)
        ]

    def _frames(self, clip: Clip, fps: float, most: int) -> Sequence[int]:
        if clip.is_sampled and clip.frames <= most:
            return range(clip.frames)
        wanted = most if clip.is_sampled else max(clip.frames / clip.fps * fps, self._fewest)
        return self.choose(clip, min(wanted, most, clip.frames))

    def _sized(self, clip: Clip, frames: int, budget: int | None, size: Resize | None) -> Geometry:
        return self.image_processor.within(clip.width, clip.height, self.pixel_limits(frames), budget, size)
