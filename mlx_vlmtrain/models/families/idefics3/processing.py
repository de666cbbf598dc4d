"""This module prepares images for Idefics3 and videos for SmolVLM2, and writes granite-docling's boxes."""

import math
import re
from collections.abc import Sequence
from datetime import timedelta
from functools import cache, cached_property
from typing import Any

import numpy as np
from PIL import Image

from ....data.boxes import Box, Corners
from ....data.conversation import Resize
from ....data.image_processor import BoxStyle, Crop, Geometry, ImageProcessor, tiles_of
from ....data.video_processor import Clip, VideoGeometry, VideoProcessor, minutes_and_seconds
from ....errors import InputError
from ...family import ImageSettings

_BOX = re.compile(r"<(?!loc_)([^<>/][^<>]*)>" + r"<loc_(\d{1,9})>" * 4)
BOUNDARY = "<fake_token_around_image>"
LONGEST_SIDE = 4096  # transformers' own bound
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_UNITS += [f"{stem}teen" for stem in ("thir", "four", "fif", "six", "seven", "eigh", "nine")]
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_MOST_IN_WORDS = 999
_SKIPPED_SECONDS = 1  # at each end of a long clip


class DocTagBoxes(BoxStyle):
    """Writes a box as granite-docling does: four marks from 0 to 500, inside a tag that names what it holds."""

    def extent(self, geometry: Geometry) -> tuple[int, int]:
        return 500, 500

    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        numbers = self.rounded(corners, geometry)
        return "".join(f"<loc_{number}>" for number in (numbers * 2)[:4])  # a point is a box with no size

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        lines = (f"<{label}>{self.write_box(corners, geometry)}</{label}>\n" for label, corners in boxes)
        return f"<doctag>{''.join(lines)}</doctag>"

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        return [Box(label, self.fractions(numbers, geometry)) for label, *numbers in _BOX.findall(text)]


class Idefics3ImageProcessor(ImageProcessor):
    """Cuts an image into a grid of square tiles, followed by the whole picture as one more."""

    image_token = "<image>"
    end_of_turn = "<end_of_utterance>"
    markup_tokens = rf"{BOUNDARY}|<global-img>|<row_\d+_col_\d+>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import Idefics3ImageProcessorPil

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
        """Returns the size that transformers first scales an image to: one longest edge, and an even short side."""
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


class SmolVLMVideoProcessor(VideoProcessor):
    """Takes a frame a second, each as one square, with sentences that give their number and times."""

    stored_name = "NarratedFilming"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        super().__init__(Idefics3ImageProcessor(config, settings), config.image_token_id, settings.values)
        self._nested = settings.values.get("video_sampling")
        sampling = self._nested or settings.values
        self.usual_fps = sampling.get("fps") or 1
        self._most = min(sampling.get("max_frames") or sampling.get("num_frames") or 64, _MOST_IN_WORDS)
        self.fewest_tokens = self.image_processor.fewest_image_tokens

    def video_geometry(self, clip: Clip, fps: float | None, budget: int | None, size: Resize | None) -> VideoGeometry:
        fps, first, last = fps or self.usual_fps, 0, clip.frames - 1
        most = min(self._most, budget // self.fewest_tokens) if budget else self._most
        wanted = clip.frames if clip.is_sampled else round(fps * clip.seconds)
        if not clip.is_sampled and clip.seconds - 2 * _SKIPPED_SECONDS > most * fps:
            skipped = _SKIPPED_SECONDS * clip.fps
            first, last = int(skipped), min(int(clip.frames - skipped), last)
        frames = np.unique(np.linspace(first, last, max(min(wanted, most), 1), dtype=int)).tolist()
        return self._video_geometry(
            clip, frames, self.image_processor.geometry(clip.width, clip.height, self.fewest_tokens), len(frames)
        )

    def budget_settings(self, fps: float | None, budget: int) -> dict[str, Any]:
        fps, most = fps or self.usual_fps, max(min(self._most, budget // self.fewest_tokens), 1)
        nested = {"video_sampling": self._nested | {"fps": fps, "max_frames": most}} if self._nested else {}
        return {"fps": fps, "num_frames": most, "do_sample_frames": True, **nested}

    def markup(self, video_geometry: VideoGeometry) -> str:
        count, length = in_words(len(video_geometry.frames)), timedelta(seconds=int(video_geometry.clip.seconds))
        frame = self.image_processor.markup(Geometry(video_geometry.crops[:1]), "", "")
        frames = "".join(f"\nFrame from {minutes_and_seconds(time)}:{frame}" for time in video_geometry.times)
        return f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n{frames}\n\n"


def in_words(number: int) -> str:
    """Spells a number below 1000 in English, as transformers' processor does with num2words."""
    if number >= 100:
        return f"{_UNITS[number // 100]} hundred" + (f" and {in_words(number % 100)}" if number % 100 else "")
    if number >= 20:
        return _TENS[number // 10] + (f"-{_UNITS[number % 10]}" if number % 10 else "")
    return _UNITS[number]
