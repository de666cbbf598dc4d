"""What a model family does with an image, as far as can be known without weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..media.resizing import FILTERS, resized
from .boxes import WHOLE_IMAGE, BoxStyle, Corners
from .conversation import END_THINK, THINK, Resize


class Crop(NamedTuple):
    """One picture that the tower sees, and the tokens that it becomes."""

    width: int
    height: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Geometry:
    """How one image is presented to the model."""

    crops: tuple[Crop, ...]
    grid: tuple[int, int] = (0, 0)  # tiles down and across, where the image is tiled
    lines: int = field(default=1, repr=False)  # that each crop's tokens are broken into. The crops imply it
    tokens: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", sum(crop.tokens for crop in self.crops))

    @property
    def runs(self) -> list[int]:
        """The length of each unbroken run of image tokens."""
        return [crop.tokens // self.lines for crop in self.crops for _ in range(self.lines)]


class ImageProcessor(ABC):
    image_token: str  # that an image's features replace
    template_token: str | None = None  # what the chat template writes for an image, if not that
    start_of_reasoning, end_of_reasoning = THINK, END_THINK
    end_of_turn: str | None = None  # where the tokenizer's EOS does not already say so
    switches_thinking = True  # if not, its template is left at its default, and never told `enable_thinking`
    template_writes_answers = True  # as the model does. If not, an answer is the reply and `end_of_turn`
    content_tokens: frozenset[str] = frozenset()  # special tokens that users may write, such as box markers
    markup_tokens = r"(?!)"  # a pattern for the special tokens that `markup` writes, or that the family reserves
    resizes_as_torch = False  # its processor has no form that uses Pillow
    takes_any_size = False  # so a row can ask for one
    fewest_image_tokens = 1
    closing_tokens = 1  # that mark an image's end
    position_axes = 1
    box_style = BoxStyle()
    processor_type: str | None = None  # transformers' name for it, where a conversion may have recorded another

    def __init__(self, processor: Any) -> None:
        self.processor = processor  # transformers' image processor: the model's settings, with its defaults

    @abstractmethod
    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        """The model's own treatment of this size if that is within `budget` tokens, else the nearest that is."""

    def sized_geometry(self, width: int, height: int, budget: int | None, size: Resize) -> Geometry:
        """`geometry`, for an image whose row asks for a size."""
        return self.geometry(width, height, budget)

    def seen_size(self, width: int, height: int, geometry: Geometry) -> tuple[int, int]:
        """The pixels that the whole image has in its sharpest crops."""
        (down, across), (left, top, right, bottom) = geometry.grid, self.window(width, height)
        crop = geometry.crops[0]
        return round(crop.width * (across or 1) / (right - left)), round(crop.height * (down or 1) / (bottom - top))

    def crop(self, image: Image.Image, geometry: Geometry) -> list[Image.Image]:
        """Resizes and cuts the image into `geometry.crops`."""
        return [self.resize(image, crop.width, crop.height) for crop in geometry.crops]

    def window(self, width: int, height: int) -> Corners:
        """The part of an image that `crop` shows the model, as fractions of it."""
        return WHOLE_IMAGE

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        """What replaces the template's image token, with one image token for each of `geometry.runs`."""
        return self.image_token

    def positions(self, is_image: np.ndarray, geometries: Sequence[Geometry]) -> np.ndarray:
        """(position_axes, tokens) for one sequence."""
        return np.arange(len(is_image))[None]

    def budget_settings(self, budget: int) -> dict[str, Any]:
        """Image processor settings that hold other programs to the same budget."""
        return {}

    def asks_to_think(self, start: str, end: str) -> bool:
        """Whether a prompt with these first and last few tokens is answered with reasoning first."""
        return end.rstrip().endswith(self.start_of_reasoning)

    def resize(self, image: Image.Image, width: int, height: int) -> Image.Image:
        resample = Image.Resampling(int(self.processor.resample))
        if self.resizes_as_torch and resample in FILTERS:
            return resized(image, width, height, resample)
        return image.resize((width, height), resample)

    def pixels(self, image: Image.Image, geometry: Geometry) -> list[np.ndarray]:
        """A normalized (height, width, 3) array for each crop."""
        settings = self.processor
        scale = np.float32(settings.rescale_factor if settings.do_rescale else 1)
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        mean, std = np.asarray(mean, np.float32), np.asarray(std, np.float32)
        return [(np.asarray(crop, np.float32) * scale - mean) / std for crop in self.crop(image, geometry)]


def tiles_of(sheet: Image.Image, grid: tuple[int, int], side: int) -> list[Image.Image]:
    """Row by row."""
    corners = [(column * side, row * side) for row in range(grid[0]) for column in range(grid[1])]
    return [sheet.crop((x, y, x + side, y + side)) for x, y in corners]


def trimmed(down: int, across: int, budget: int) -> tuple[int, int]:
    """For a grid of tokens that overshoots by rounding up, or by keeping one token across a strip."""
    while down * across > budget:
        down, across = (down - 1, across) if down > across else (down, across - 1)
    return down, across
