"""This module prepares images for LFM2-VL, and writes its boxes."""

import json
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from PIL import Image

from ....data.boxes import Box, Corners, is_point
from ....data.image_processor import BoxStyle, Crop, Geometry, ImageProcessor, tiles_of, trimmed
from ....errors import InputError
from ....media.resizing import FILTERS
from ...family import ImageSettings

STEPS = 1000
# transformers' processor for this family cannot be imported without torchvision, so its defaults are here.
_DEFAULTS: dict[str, Any] = {
    "encoder_patch_size": 16,
    "downsample_factor": 2,
    "min_image_tokens": 64,
    "max_image_tokens": 256,
    "do_image_splitting": True,
    "max_pixels_tolerance": 2.0,
    "tile_size": 512,
    "min_tiles": 2,
    "max_tiles": 10,
    "use_thumbnail": True,
    "resample": int(Image.Resampling.BILINEAR),
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
FIRST_VOCABULARY = 65536
_COUNTS = ("min_image_tokens", "max_image_tokens", "tile_size", "min_tiles", "max_tiles")


class JsonFractionBoxes(BoxStyle):
    """Writes a JSON list of `label` and `bbox` in fractions of the image, as the smaller models do."""

    box_key, point_key = "bbox", "point"

    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        return str(self._numbers(corners, geometry))

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        items = [
            {"label": label, self.point_key if is_point(corners) else self.box_key: self._numbers(corners, geometry)}
            for label, corners in boxes
        ]
        return json.dumps(items, ensure_ascii=False)

    def fractions(self, numbers: Any, geometry: Geometry) -> Corners:
        return super().fractions([number * STEPS for number in numbers], geometry)

    def _numbers(self, corners: Corners, geometry: Geometry) -> list[float]:
        return [number / STEPS for number in self.rounded(corners, geometry)]


class Lfm2ImageProcessor(ImageProcessor):
    """Keeps a small image's shape, and cuts a large one into square tiles followed by a thumbnail."""

    resizes_as_torch = True
    image_token = "<image>"
    end_of_turn = "<|im_end|>"
    markup_tokens = r"<\|(image_\w+|img_\w+|tool_\w+|reserved_\d+|startoftext|pad)\|>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        given = {key: value for key, value in settings.values.items() if value is not None}
        super().__init__(SimpleNamespace(**_DEFAULTS | given))
        self._settings = settings
        self._patch, self._merge = config.vision_config.patch_size, config.downsample_factor
        self._side = self._patch * self._merge  # pixels a token
        # LFM2.5-VL-3B came with a larger vocabulary, and changed to the usual way of writing boxes.
        self.box_style = JsonFractionBoxes() if config.text_config.vocab_size <= FIRST_VOCABULARY else BoxStyle()

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        self._check_settings()
        geometry = self._under(self.processor, width, height)
        if budget and geometry.tokens > budget:
            tighter = SimpleNamespace(**vars(self.processor) | self.budget_settings(budget))
            geometry = self._under(tighter, width, height)
        if budget and geometry.tokens > budget:
            whole = self._whole(tighter, width, height)
            down, across = trimmed(whole.height // self._side, whole.width // self._side, budget)
            geometry = Geometry((self._crop(down, across),))
        return geometry

    def crop(self, image: Image.Image, geometry: Geometry) -> list[Image.Image]:
        (rows, columns), side = geometry.grid, self.processor.tile_size
        whole = [self.resize(image, crop.width, crop.height) for crop in geometry.crops[rows * columns :]]
        if not rows:
            return whole
        sheet = self.resize(image, columns * side, rows * side)
        return [*tiles_of(sheet, geometry.grid, side), *whole]

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        rows, columns = geometry.grid
        labels = [f"<|img_row_{row + 1}_col_{column + 1}|>" for row in range(rows) for column in range(columns)]
        labels.append("<|img_thumbnail|>" if rows else "")
        crops = "".join(label + self.image_token for label in labels[: len(geometry.crops)])
        return f"<|image_start|>{crops}<|image_end|>"

    def budget_settings(self, budget: int) -> dict[str, Any]:
        own = self.processor
        most = min(own.max_image_tokens, budget)
        tiles = min((budget - most * own.use_thumbnail) // (own.tile_size // self._side) ** 2, own.max_tiles)
        splitting = {"max_tiles": tiles} if tiles >= max(own.min_tiles, 2) else {"do_image_splitting": False}
        return {"min_image_tokens": min(own.min_image_tokens, most), "max_image_tokens": most, **splitting}

    def _under(self, settings: Any, width: int, height: int) -> Geometry:
        """Returns the geometry that transformers' processor gives this size under `settings`."""
        whole, side = self._whole(settings, width, height), self._side
        down, across = (max(round(length / side), 1 / self._merge) for length in (height, width))
        is_large = down * across > settings.max_image_tokens * settings.max_pixels_tolerance
        if not (settings.do_image_splitting and is_large and settings.max_tiles > 1):
            return Geometry((whole,))
        rows, columns = _nearest_grid(settings, width, height)
        if rows * columns == 1:  # for which transformers' processor writes another count of tokens than it makes
            return Geometry((whole,))
        tiles = (self._crop(settings.tile_size // side, settings.tile_size // side),) * (rows * columns)
        return Geometry((*tiles, whole) if settings.use_thumbnail else tiles, (rows, columns))

    def _whole(self, settings: Any, width: int, height: int) -> Crop:
        """Returns the image as one crop, at its own size unless that makes too many tokens or too few."""
        side, lengths = self._side, (height, width)
        down, across = (max(round(length / side), 1) for length in lengths)
        if down * across > settings.max_image_tokens:
            excess = math.sqrt(height * width / (settings.max_image_tokens * side**2))
            down, across = (max(math.floor(length / excess / side), 1) for length in lengths)
        elif down * across < settings.min_image_tokens:
            growth = math.sqrt(settings.min_image_tokens * side**2 / (height * width))
            down, across = (math.ceil(length * growth / side) for length in lengths)
        return self._crop(down, across)

    def _crop(self, down: int, across: int) -> Crop:
        return Crop(across * self._side, down * self._side, down * across)

    def _check_settings(self) -> None:
        own, file = self.processor, self._settings.file
        if any(type(getattr(own, key)) is not int or getattr(own, key) < 1 for key in _COUNTS):
            raise InputError(f"{file} needs whole numbers above 0 for {', '.join(_COUNTS)}. Correct them.")
        if (own.encoder_patch_size, own.downsample_factor) != (self._patch, self._merge) or own.tile_size % self._side:
            raise InputError(
                f"{file} does not fit the tower in {self._settings.config_file}. Set encoder_patch_size to "
                f"{self._patch}, downsample_factor to {self._merge}, and tile_size to a multiple of {self._side}."
            )
        if own.do_image_splitting and own.min_tiles > own.max_tiles:
            raise InputError(f"{file} has min_tiles {own.min_tiles}, above max_tiles. Lower it to {own.max_tiles}.")
        if own.resample not in FILTERS:
            raise InputError(f"{file} has resample {own.resample!r}. Set it to 2 (bilinear) or 3 (bicubic).")


def _nearest_grid(settings: Any, width: int, height: int) -> tuple[int, int]:
    """Returns the rows and columns that are nearest to the image in shape.

    Of equally near grids, it takes the largest that the image fills over half of.
    """
    grids = [
        (count // columns, columns)
        for count in range(settings.min_tiles, settings.max_tiles + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]
    errors = [abs(width / height - columns / rows) for rows, columns in grids]
    least = min(errors)
    nearest = [grid for grid, error in zip(grids, errors) if error == least]
    filled = [grid for grid in nearest if 2 * width * height > math.prod(grid) * settings.tile_size**2]
    return filled[-1] if filled else nearest[0]
