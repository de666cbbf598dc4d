"""A few of the frames that the model is given of a video, side by side."""

import numpy as np
from PIL import Image

from ..data.example import PlacedImage
from ..data.filming import Reel
from ..data.seeing import frames_of
from ..system.console import counted

SHOWN = 6  # frames
TERMINAL_WIDTH = 76  # characters
_CUBE_LEVELS = np.array([0, 95, 135, 175, 215, 255])  # of each primary, among a terminal's 256 colours


def _shown(reel: Reel) -> tuple[int, ...]:
    places = np.linspace(0, len(reel.frames) - 1, min(SHOWN, len(reel.frames))).round()
    return tuple(reel.frames[int(place)] for place in places)


def told(reel: Reel) -> str:
    times = ", ".join(f"{frame / reel.clip.fps:.1f}" for frame in _shown(reel))
    some = f", {SHOWN} of them" if len(reel.frames) > SHOWN else ","
    return f"{counted(len(reel.frames), 'frame')} of {reel.clip.seconds:.1f} s{some} at {times} s"


def strip_of(video: PlacedImage, most_width: int) -> Image.Image:
    """Each frame has the shape that the model sees it in."""
    reel = video.geometry
    assert isinstance(reel, Reel)
    (width, height, _), numbers, gap = reel.crops[0], _shown(reel), most_width // 200 + 1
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
