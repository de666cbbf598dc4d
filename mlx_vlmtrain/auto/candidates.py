"""Builds the runs that --auto may choose among."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..config import DEFAULT_MAX_IMAGE_TOKENS, TrainConfig
from ..data.example import PlacedImage
from ..errors import InputError
from ..preprocessing.findings import measure_shrinking
from ..system.console import without_warnings
from ..training.setup import OPEN_SETTINGS, Run

MIDDLE_SIZE = 320
LARGER_SIZES = (MIDDLE_SIZE, DEFAULT_MAX_IMAGE_TOKENS, 2 * DEFAULT_MAX_IMAGE_TOKENS)  # tokens of a picture
MOST_SHRUNK_SHARE = 0.1


class Candidates:
    """Builds the run that the user's settings make with others added, through the same checks as any run."""

    def __init__(self, build: Callable[[TrainConfig], Run], given: TrainConfig, first: Run) -> None:
        """`first` is the run at the smallest picture size, from which the search starts."""
        self.given, self.first, self._build = replace(given, auto=False), first, build
        self.open: list[str] = (first.record.identity or {})[OPEN_SETTINGS]  # the settings that it may choose
        self._built: dict[str, Run | str] = {}

    def run(self, settings: Mapping[str, Any]) -> Run | str:
        """Returns the run with these settings, or why there can be none, such as that it would not fit in memory."""
        key = repr(sorted(settings.items()))
        if key not in self._built:
            try:
                with without_warnings():
                    run = self._build(replace(self.given, **settings))
                self._built[key] = run if _rows_of(run) == _rows_of(self.first) else "it would train on other rows"
            except InputError as error:
                self._built[key] = str(error)
        return self._built[key]

    def larger_sizes(self) -> list[int]:
        """Returns each larger --max-image-tokens that shows the pictures otherwise than the one before it."""
        builder, images = self.first.spec.example_builder, _pictures_of(self.first)
        shapes = {(image.info.width, image.info.height, image.size) for image in images}

        def geometries(size: int) -> list[Any]:
            return [builder.geometry(width, height, size, asked) for width, height, asked in shapes]

        sizes = [builder.max_image_tokens]
        for size in LARGER_SIZES:
            if size > sizes[-1] and geometries(size) != geometries(sizes[-1]):
                sizes.append(size)
        return sizes[1:]


def shrinks_pictures(run: Run) -> bool:
    images = _pictures_of(run)
    shrunk = measure_shrinking(images, run.spec.pretrained.image_processor).get("images", 0)
    return bool(shrunk > MOST_SHRUNK_SHARE * len(images))


def _pictures_of(run: Run) -> list[PlacedImage]:
    return [image for example in run.splits.train for image in example.images if not image.is_video]


def _rows_of(run: Run) -> list[tuple[Any, int]]:
    return [(row.conversation.where, len(row.conversation.turns)) for row in run.splits.train]
