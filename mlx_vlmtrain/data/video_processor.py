"""What a model family does with a video: which frames it takes, at what size, and the text around them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .conversation import Resize
from .image_processor import Geometry, ImageProcessor


class Clip(NamedTuple):
    """A video as a family needs to know it."""

    width: int
    height: int
    frames: int
    fps: float
    is_sampled: bool  # its frames were chosen already, so all of them are used

    @property
    def seconds(self) -> float:
        return self.frames / self.fps


@dataclass(frozen=True, kw_only=True)
class VideoGeometry(Geometry):
    """How one video is presented to the model. Each crop is a frame, or as many as the tower takes together."""

    video_processor: "VideoProcessor"
    clip: Clip
    frames: tuple[int, ...]  # of the clip
    moments: tuple[int, ...]  # each crop's place on the time axis, if its positions have one

    @property
    def times(self) -> list[float]:
        return [frame / self.clip.fps for frame in self.frames]

    def __repr__(self) -> str:
        """Returns its part of the key under which features are stored, which version 1 of the store fixes."""
        sampled = f"clip={self.clip}, frames={self.frames}, moments={self.moments}"
        return f"Reel(crops={self.crops}, grid={self.grid}, filming={self.video_processor!r}, {sampled})"


class VideoProcessor(ABC):
    """Its `image_processor` treats each frame, with the model's settings for video and not those for images."""

    stored_name = ""  # in the keys of stored features, if not the name of its class
    template_text: str | None = None  # what the chat template writes for a video. None if it knows of none
    usual_fps = 2.0  # at which frames are taken, or those of a list are thought to have been
    fewest_tokens = 1  # of a frame

    def __init__(self, image_processor: ImageProcessor, token_id: int, settings: object) -> None:
        """`token_id` is the one that a video's features replace."""
        self.image_processor, self.token_id, self._settings = image_processor, token_id, settings
        image_processor.resizes_as_torch = True  # as every video processor does

    def __repr__(self) -> str:
        """Part of the key under which features are stored."""
        return f"{self.stored_name or type(self).__name__}({self._settings!r})"

    @abstractmethod
    def video_geometry(self, clip: Clip, fps: float | None, budget: int | None, size: Resize | None) -> VideoGeometry:
        """The model's own treatment at `fps` if that is within `budget` tokens, else the nearest that is."""

    @abstractmethod
    def markup(self, video_geometry: VideoGeometry) -> str:
        """What replaces the template's text, with one image token for each crop."""

    @abstractmethod
    def budget_settings(self, fps: float | None, budget: int) -> dict[str, Any]:
        """Returns the settings that hold transformers' video processor to the same rate and budget."""

    def pixels(self, frames: Iterable[Image.Image], video_geometry: VideoGeometry) -> list[np.ndarray]:
        """A normalized array for each crop. Each frame is made small before the next is decoded."""
        return [self.image_processor.pixels(frame, Geometry(video_geometry.crops[:1]))[0] for frame in frames]

    def _video_geometry(
        self, clip: Clip, frames: Sequence[int], each: Geometry, count: int, moments: Sequence[int] = ()
    ) -> VideoGeometry:
        return VideoGeometry(
            each.crops * count, video_processor=self, clip=clip, frames=tuple(map(int, frames)), moments=tuple(moments)
        )


def minutes_and_seconds(seconds: float) -> str:
    return f"{int(seconds // 60):02}:{int(seconds % 60):02}"
