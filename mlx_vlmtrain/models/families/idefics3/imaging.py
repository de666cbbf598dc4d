"""An image becomes a grid of square tiles, followed by the whole picture as one more."""

import math
from functools import cache, cached_property
from typing import Any

from PIL import Image

from ....data.boxes.box_style import BoxStyle
from ....data.imaging import Crop, Geometry, Imaging, tiles_of
from ....errors import InputError
from ...family import ImageSettings
from .boxes import DocTagBoxes

BOUNDARY = "<fake_token_around_image>"
LONGEST_SIDE = 4096  # transformers' own bound


class TiledImaging(Imaging):
    image_token = "<image>"
    end_of_turn = "<end_of_utterance>"
    markup_tokens = rf"{BOUNDARY}|<global-img>|<row_\d+_col_\d+>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        super().__init__(Idefics3ImageProcessorPil(**settings.values))
        self._settings = settings
        self._side = self.processor.max_image_size["longest_edge"]
        self._edge = self.processor.size["longest_edge"]
        self._patch, self._shuffle = config.vision_config.patch_size, config.scale_factor
        self.fewest_image_tokens = (self._side // self._patch // self._shuffle) ** 2

    @cached_property
    def box_style(self) -> BoxStyle:  # type: ignore[override]
        return DocTagBoxes() if self._settings.has_token("<doctag>") else BoxStyle()

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        if self._side // self._patch % self._shuffle:
            raise InputError(
                f"{self._settings.file} makes {self._side} px tiles, but {self._settings.config_file} needs a multiple "
                f"of {self._patch * self._shuffle} px (patch_size times scale_factor). Correct max_image_size."
            )
        tile = Crop(self._side, self._side, self.fewest_image_tokens)
        width, height = self._first_size(width, height)
        long_side = math.ceil(max(width, height) / self._side) if self.processor.do_image_splitting else 1
        for along in range(long_side, 1, -1):
            # Written as transformers writes it, since rounding can decide the number of tiles.
            across = along * self._side / (width / height) if width >= height else along * self._side * (width / height)
            across = max(math.ceil(int(across) / self._side), 1)
            if not budget or (along * across + 1) * tile.tokens <= budget:
                return Geometry((tile,) * (along * across + 1), (across, along) if width >= height else (along, across))
        return Geometry((tile,))

    def crop(self, image: Image.Image, geometry: Geometry) -> list[Image.Image]:
        side = self._side
        rows, columns = geometry.grid
        image = self.resize(image, *self._first_size(*image.size))
        if rows:
            image = self.resize(image, columns * side, rows * side)
        return [*tiles_of(image, geometry.grid, side), self.resize(image, side, side)]

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        return _markup(*geometry.grid, self.image_token)

    def budget_settings(self, budget: int) -> dict[str, Any]:
        # Other programs have one setting for all images, so it is the one under which a square image fits.
        along = math.isqrt(max(budget // self.fewest_image_tokens - 1, 0))
        if along < 2:
            return {"do_image_splitting": False}
        return {"size": {"longest_edge": min(self._edge, along * self._side)}}

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        """The processor first scales every image, up or down, to one longest edge, with an even short side."""
        if not self.processor.do_resize:
            return width, height
        edge = min(self._edge, LONGEST_SIDE)
        short = int(edge / (width / height) if width >= height else edge * (width / height))
        short = max(short + short % 2, 1)
        return (edge, short) if width >= height else (short, edge)


@cache
def _markup(rows: int, columns: int, image_token: str) -> str:
    lines = [
        "".join(f"{BOUNDARY}<row_{row + 1}_col_{column + 1}>{image_token}" for column in range(columns)) + "\n"
        for row in range(rows)
    ]
    return "".join(lines) + ("\n" if rows else "") + f"{BOUNDARY}<global-img>{image_token}{BOUNDARY}"
