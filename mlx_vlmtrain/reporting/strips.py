"""A few of the frames that the model is given of a video, side by side."""

import numpy as np
from PIL import Image

from ..data.example import PlacedImage, frames_of
from ..data.video_processor import VideoGeometry
from ..system.console import counted

SHOWN = 6  # frames
TERMINAL_WIDTH = 76  # characters
_CUBE_LEVELS = np.array([0, 95, 135, 175, 215, 255])  # of each primary, among a terminal's 256 colours


def _shown(video_geometry: VideoGeometry) -> tuple[int, ...]:
    places = np.linspace(0, len(video_geometry.frames) - 1, min(SHOWN, len(video_geometry.frames))).round()
    return tuple(video_geometry.frames[int(place)] for place in places)


def told(video_geometry: VideoGeometry) -> str:
    times = ", ".join(f"{frame / video_geometry.clip.fps:.1f}" for frame in _shown(video_geometry))
    some = f", {SHOWN} of them" if len(video_geometry.frames) > SHOWN else ","
    return f"{counted(len(video_geometry.frames), 'frame')} of {video_geometry.clip.seconds:.1f} s{some} at {times} s"


def strip_of(video: PlacedImage, most_width: int) -> Image.Image:
    """Each frame has the shape that the model sees it in."""
    video_geometry = video.geometry
    assert isinstance(video_geometry, VideoGeometry)
    (width, height, _), numbers, gap = video_geometry.crops[0], _shown(video_geometry), most_width // 200 + 1
    scale = ((most_width + gap) // SHOWN - gap) / max(width, height)
    width, height = max(round(width * scale), 1), max(round(height * scale), 1)
    strip = Image.new("RGB", (len(numbers) * (width + gap) - gap, height), "grey")
    for index, frame in enumerate(frames_of(video, numbers)):
        strip.paste(frame.resize((width, height), Image.Resampling.LANCZOS), (index * (width + gap), 0))
    return strip


def terminal_strip(video: PlacedImage) -> list[str]:
    """Each character is two pixels, one above the other. Terminal.app long had only 256 colours."""
    pixels = np.asarray(strip_of(video, TERMINAL_WIDTH), int)
    colours = 16 + np.abs(pixels[..., None] - _CUBE_LEVELS).argmin(axis=-1) @ [36, 6, 1]
    return [
        "".join(f"\033[38;5;{top};48;5;{bottom}m▀" for top, bottom in zip(*colours[row : row + 2][[0, -1]])) + "\033[0m"
        for row in range(0, len(colours), 2)
    ]
