"""A video as a cell or a message's part gives it: a file or frames, and the keys that say how to take it."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import RowError
from ...media.videos import FrameList, Video, VideoFile
from ..columns import plain
from ..kinds import is_frame
from ..pictures import Pictures
from ..values import image_values, is_blank, looks_like_list, native

SPAN_KEYS = ("video_start", "video_end")
_RATE_KEYS = ("fps", "sample_fps")
_FILE_KEYS = ("bytes", "path", "url")


class Timing(NamedTuple):
    fps: float | None = None
    start: float = 0  # seconds
    end: float | None = None

    @staticmethod
    def of(video: Video) -> "Timing":
        return Timing(video.fps, video.start, video.end) if isinstance(video, VideoFile) else Timing(video.fps)

    def applied(self, video: Video) -> Video:
        """What this leaves open stays as the video has it."""
        fps = self.fps or video.fps
        if isinstance(video, VideoFile):
            has_span = self.start or self.end
            return replace(video, fps=fps, start=self.start, end=self.end) if has_span else replace(video, fps=fps)
        assert isinstance(video, FrameList)
        if self.start or self.end:
            cause = "video_start or video_end is given for a list of frames"
            raise RowError("invalid timing", cause, "list only the frames that are wanted")
        return replace(video, fps=fps)


def take_timing(cells: dict[str, Any]) -> Timing:
    """Removes the keys that it reads."""
    rates = {rate for key in _RATE_KEYS if (rate := _take_number(cells, key, "frames a second")) is not None}
    start, end = (_take_number(cells, key, "seconds") for key in SPAN_KEYS)
    if len(rates) > 1:
        raise RowError("invalid timing", "fps and sample_fps differ", "give one of them")
    if end is not None and end <= (start or 0):
        cause = f"video_start is {start or 0:g} and video_end is {end:g}"
        raise RowError("invalid timing", cause, "give an end that is after the start")
    return Timing(next(iter(rates), None), start or 0, end)


def _take_number(cells: dict[str, Any], key: str, unit: str) -> float | None:
    value = native(cells.pop(key, None))
    if is_blank(value):
        return None
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf or (key in _RATE_KEYS and not number):
        raise RowError("invalid timing", f"{key} is {reprlib.repr(value)}", f"write a positive number of {unit}")
    return number


def cell_videos(cell: Any, pictures: Pictures, unread: dict[str, Any]) -> list[Video]:
    """A list of pictures is one video, and any other list has one in each item. Keys left over go to `unread`."""
    items = image_values(cell)
    is_list = isinstance(native(cell), list) or looks_like_list(cell)
    is_one = is_list and items and all(map(is_frame, items))
    return [one_video(item, pictures, unread) for item in ([items] if is_one else items)]


def one_video(value: Any, pictures: Pictures, unread: dict[str, Any]) -> Video:
    value = native(value)
    if not isinstance(value, Mapping):
        return pictures.video(value)
    rest = {plain(key): cell for key, cell in value.items() if cell is not None}
    file = {key: rest.pop(key) for key in _FILE_KEYS if key in rest}
    if not file:
        raise RowError("not a video", f"{reprlib.repr(value)} is not a video", "give its path, URL or bytes")
    video = take_timing(rest).applied(pictures.video(file if "bytes" in file else next(iter(file.values()))))
    unread.update(rest)
    return video
