"""Qwen keeps an image's shape: one crop, with a token for each square of merged patches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....data.boxes.box_style import BoxStyle
from ....data.conversation import Resize
from ....data.filming import Reel
from ....data.imaging import Crop, Geometry, Imaging, trimmed
from ....errors import InputError
from ...family import ImageSettings

WIDEST_ASPECT = 200  # transformers refuses a thinner strip; we squeeze it to this
SmartResize = Callable[[int, int, int, float, float], tuple[int, int]]  # height, width, step, least and most pixels


class GridImaging(Imaging):
    """For every model that sizes and places images as Qwen does."""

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
        """`pixels` are the fewest and the most, unless the row asks for a `size`."""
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
        """Text advances on all three axes. An image spreads over two and a video over three, and text resumes past."""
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
    """Each unbroken run of tokens: a crop, and the moments at which one like it is shown."""
    if isinstance(geometry, Reel) and geometry.moments:
        return [(geometry.crops[0], geometry.moments)]
    return [(crop, (0,)) for crop in geometry.crops]


class QwenImaging(GridImaging):
    image_token = "<|image_pad|>"
    end_of_turn = "<|im_end|>"
    content_tokens = frozenset(
        f"<|{name}_{end}|>" for name in ("box", "quad", "object_ref") for end in ("start", "end")
    )
    markup_tokens = r"<\|(vision|image|video|audio)_(start|end|pad)\|>|<tts_\w+>"

    def __init__(self, config: Any, settings: ImageSettings, box_style: BoxStyle) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        super().__init__(config, settings, Qwen2VLImageProcessorPil, smart_resize)
        self.box_style = box_style
