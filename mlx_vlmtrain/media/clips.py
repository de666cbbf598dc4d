"""A video file's frames, upright, through PyAV. One frame is in memory at a time.

A phone varies its frame rate with the light. Such a clip is read as if it had its usual rate throughout: frame i is the
one on screen at i / fps seconds. Where the rate is constant, that is the file's own frame i.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..errors import RowError
from . import pixels
from .image_sources import ImageSource
from .tone_mapping import HLG, PQ, tone_mapped
from .videos import VideoFile

# FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,ogg,flv,gif,apng"
_HIGHEST_FPS = 240
# The signs of a display matrix's first two rows, as an EXIF orientation.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    **{(1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4},
    **{(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8},
}


class Timeline(NamedTuple):
    fps: float
    shown: np.ndarray  # the time stamp of the file's frame that stands for each of ours
    keyframes: np.ndarray  # time stamps at which decoding can start
    is_counted: bool  # the file's stamps cannot be trusted, and each frame's is its number


def survey(video: VideoFile) -> tuple[Image.Image, int, float]:
    """Its first frame, and the number and rate of its frames. Only that one is decoded."""
    timeline = _timeline(video)
    (first,) = _decoded(video, timeline, [0])
    return first, len(timeline.shown), timeline.fps


def is_hdr(video: VideoFile) -> bool:
    with _opened(video.file) as (_, stream):
        return stream.codec_context.color_trc in (PQ, HLG)


def frames_of(video: VideoFile, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """`numbers` never fall."""
    return _decoded(video, _timeline(video), numbers)


@contextmanager
def _opened(file: ImageSource) -> Iterator[tuple[Any, Any]]:
    name = file.name
    try:
        import av
    except ImportError:
        cause = f"{name} is a video, and PyAV, which decodes videos, is not installed"
        raise RowError("PyAV missing", cause, "run `pip install av`, or install this project's `video` extra") from None
    with file.open() as bytes_:
        try:
            with av.open(
                bytes_, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="replace"
            ) as container:
                streams = [
                    item for item in container.streams.video if item.disposition.attached_pic not in item.disposition
                ]
                if not streams or streams[0].codec_context is None:
                    raise RowError(
                        "not a video", f"{name} has no pictures that can be decoded", "give an H.264 or HEVC file"
                    )
                pixels.check_sides(streams[0].width, streams[0].height, name)
                yield container, streams[0]
        except av.FFmpegError as error:
            raise _damaged(file, error.strerror) from None


def _damaged(file: ImageSource, how: str | None) -> RowError:
    cause = f"{file.name} is truncated, damaged or not a video ({how})"
    return RowError("damaged video", cause, "copy it again, or save it as MP4")


def _timeline(video: VideoFile) -> Timeline:
    whole = _whole_timeline(video.file, video.file.stamp())
    middles = (np.arange(len(whole.shown)) + 0.5) / whole.fps
    shown = whole.shown[(middles >= video.start) & (middles < (video.end or np.inf))]
    if not len(shown):
        cause = (
            f"{video.name} asks for a part that has no frame: the video lasts {len(middles) / whole.fps:.1f} seconds"
        )
        raise RowError("missing frames", cause, "correct video_start and video_end")
    return whole._replace(shown=shown)


@lru_cache(16)
def _whole_timeline(file: ImageSource, stamp: str) -> Timeline:
    """From the packets alone, since the number of frames that a file states may be absent or wrong."""
    stamps, keyframes, last_end = [], [], 0
    reached = 0.0  # seconds, by any stream
    with _opened(file) as (container, stream):
        for packet in container.demux():
            end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            reached = max(reached, float(end * (packet.time_base or 0)))
            if packet.stream.index != stream.index or not packet.size:
                continue
            if packet.is_corrupt:
                raise _damaged(file, "a frame is incomplete")
            keyframes += [packet.pts] * packet.is_keyframe
            if not packet.is_discard:  # a phone trims a clip by marking frames as not shown
                stamps.append(packet.pts)
                last_end = max(last_end, end)
        tick, stated_rate = float(stream.time_base), float(stream.average_rate or stream.guessed_rate or 25)
        stated_seconds = (container.duration or 0) / 1e6
        is_counted = None in stamps or container.format.name == "avi"  # where they are in the order of decoding
    if not stamps:
        raise _damaged(file, "it has no frames")
    ordered = np.arange(len(stamps)) if is_counted else np.sort(stamps)
    seconds = ordered / stated_rate if is_counted else (ordered - ordered[0]) * tick
    if stated_seconds > max(reached, seconds[-1]) + max(np.diff(seconds).max(initial=0), 1):
        raise _damaged(file, f"it holds {reached:.1f} of its {stated_seconds:.1f} seconds")
    if is_counted:
        return Timeline(stated_rate, ordered, ordered[:1], True)
    fps, shown = _evened(seconds, (last_end - ordered[0]) * tick, stated_rate)
    return Timeline(fps, ordered[shown], np.sort([key for key in keyframes if key is not None]), False)


def _evened(seconds: np.ndarray, length: float, stated_rate: float) -> tuple[float, np.ndarray]:
    """A constant rate for frames at these times, and which of them is on screen in the middle of each step."""
    numbers = np.arange(len(seconds))
    if np.abs(seconds * stated_rate - numbers).max() < 0.5 and length * stated_rate < len(seconds) + 1.5:
        return stated_rate, numbers
    gaps = np.diff(seconds, append=max(length, seconds[-1]))
    usual_gap = max(float(np.median(gaps)), 1 / _HIGHEST_FPS)
    middles = (np.arange(round(max(length, seconds[-1] + usual_gap) / usual_gap)) + 0.5) * usual_gap
    return 1 / usual_gap, np.searchsorted(seconds, middles) - 1


def _decoded(video: VideoFile, timeline: Timeline, numbers: Sequence[int]) -> Iterator[Image.Image]:
    with _opened(video.file) as (container, stream):
        has_index = "mp4" in container.format.name or "matroska" in container.format.name
        frames, frame, reached = container.decode(stream), None, None
        for wanted in timeline.shown[list(numbers)].tolist():
            passed = timeline.keyframes[timeline.keyframes <= wanted]
            if has_index and len(passed) > 1 and (reached is None or passed[-1] > reached):
                frames, reached = _rewound(container, stream, timeline.keyframes, wanted), None
            while reached is None or reached < wanted:
                frame = next(frames, None)
                if frame is None or (frame.pts is None and not timeline.is_counted):
                    raise _damaged(video.file, "a frame cannot be decoded")
                reached = frame.pts if not timeline.is_counted else 0 if reached is None else reached + 1
            yield _upright(frame, float(stream.sample_aspect_ratio or 1), stream.codec_context.color_trc)


def _rewound(container: Any, stream: Any, keyframes: np.ndarray, wanted: int) -> Iterator[Any]:
    """Frames from no later than `wanted`. Those just before a keyframe may need the one before it, as in HEVC."""
    for start in [*keyframes[keyframes <= wanted][::-1].tolist(), int(keyframes.min(initial=wanted)) - 1]:
        container.seek(start, stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and first.pts <= wanted:
            break
    return chain([first], frames)


def _upright(frame: Any, pixel_aspect: float, transfer: int) -> Image.Image:
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    image = pixels.to_rgb(Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24")))
    image = pixels.stretched(tone_mapped(image, transfer), pixel_aspect)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    signs = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist() if matrix else (1, 0, 0, 1)
    return pixels.turned(image, _ORIENTATIONS.get(tuple(signs), 1))
