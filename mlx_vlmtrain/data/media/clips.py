"""A video file's frames, upright, through PyAV. One frame is in memory at a time.

A phone varies its frame rate with the light. Every clip is therefore read as if it had its mean rate throughout: frame
i is the one on screen at i / fps seconds. Where the rate is constant, that is the file's own frame i.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...errors import RowError
from . import pixels
from .videos import VideoFile

# FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,ogg,flv,gif,apng"
# The signs of a display matrix's first two rows, as an EXIF orientation.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    **{(1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4},
    **{(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8},
}


class Timeline(NamedTuple):
    fps: float
    shown: np.ndarray  # the time stamp of the file's frame that stands for each of ours
    keyframes: np.ndarray  # time stamps at which decoding can start


def survey(video: VideoFile) -> tuple[Image.Image, int, float]:
    """Its first frame, and the number and rate of its frames. Only that one is decoded."""
    timeline = _timeline(video)
    (first,) = _decoded(video, timeline, [0])
    return first, len(timeline.shown), timeline.fps


def frames_of(video: VideoFile, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """`numbers` never fall."""
    return _decoded(video, _timeline(video), numbers)


@contextmanager
def _opened(video: VideoFile) -> Iterator[tuple[Any, Any]]:
    name = video.file.name
    try:
        import av
    except ImportError:
        cause = f"{name} is a video, and PyAV, which decodes videos, is not installed"
        raise RowError("PyAV missing", cause, "run `pip install av`, or install this project's `video` extra") from None
    with video.open() as file:
        try:
            with av.open(
                file, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="replace"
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
            raise _damaged(video, error.strerror) from None


def _damaged(video: VideoFile, how: str | None) -> RowError:
    cause = f"{video.file.name} is truncated, damaged or not a video ({how})"
    return RowError("damaged video", cause, "copy it again, or save it as MP4")


def _timeline(video: VideoFile) -> Timeline:
    """From the packets alone, since the number of frames that a file states may be absent or wrong."""
    stamps, keyframes, packets, end = [], [], 0, 0
    with _opened(video) as (container, stream):
        for packet in container.demux(stream):
            stamp = packet.dts if packet.pts is None else packet.pts
            if packet.is_corrupt:
                raise _damaged(video, "a frame is incomplete")
            packets += bool(packet.size)
            if packet.size and stamp is not None:
                keyframes += [stamp] * packet.is_keyframe
                if not packet.is_discard:  # a phone trims a clip by marking frames as not shown
                    stamps.append(stamp)
                    end = max(end, stamp + (packet.duration or 0))
        tick, stated_rate = float(stream.time_base), float(stream.average_rate or stream.guessed_rate or 0)
        stated_seconds = float(stream.duration or 0) * tick
    if not stamps:
        raise _damaged(video, "it has no frames")
    ordered = np.sort(stamps)
    seconds = (ordered - ordered[0]) * tick
    length = (end - ordered[0]) * tick
    if stated_seconds > length + 1:
        raise _damaged(video, f"it holds {length:.1f} of its {stated_seconds:.1f} seconds")
    is_as_stated = stated_rate and abs(len(ordered) - length * stated_rate) <= 1  # stamps are rounded, and it is not
    fps = stated_rate if is_as_stated or not length else len(ordered) / length
    middles = (np.arange(len(ordered)) + 0.5) / (fps or 1)
    chosen = middles[(middles >= video.start) & (middles < (video.end or np.inf))]
    if not len(chosen):
        cause = f"{video.name} asks for a part of the video that has no frame: it lasts {length:.1f} seconds"
        raise RowError("missing frames", cause, "correct video_start and video_end")
    return Timeline(fps or 1, ordered[np.searchsorted(seconds, chosen) - 1], np.sort(keyframes))


def _decoded(video: VideoFile, timeline: Timeline, numbers: Sequence[int]) -> Iterator[Image.Image]:
    with _opened(video) as (container, stream):
        can_seek = "mp4" in container.format.name or "matroska" in container.format.name  # others have no exact index
        frames, frame = container.decode(stream), None
        for wanted in timeline.shown[list(numbers)].tolist():
            reached = timeline.shown.min() if frame is None else frame.pts
            skipped = timeline.keyframes[(timeline.keyframes > reached) & (timeline.keyframes <= wanted)]
            if can_seek and (len(skipped) or (frame is None and video.start)):
                frames, frame = _rewound(container, stream, timeline.keyframes, wanted), None
            while frame is None or frame.pts < wanted:
                frame = next(frames, None)
                if frame is None or frame.pts is None:
                    raise _damaged(video, "a frame cannot be decoded")
            yield _upright(frame, stream.sample_aspect_ratio or 1)


def _rewound(container: Any, stream: Any, keyframes: np.ndarray, wanted: int) -> Iterator[Any]:
    """Frames from no later than `wanted`. Those just before a keyframe may need the one before it, as in HEVC."""
    for start in [*keyframes[keyframes <= wanted][::-1].tolist(), int(keyframes.min(initial=wanted)) - 1]:
        container.seek(start, stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and first.pts <= wanted:
            break
    return chain([first], frames)


def _upright(frame: Any, pixel_aspect: float) -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if pixel_aspect != 1:
        image = image.resize((round(image.width * pixel_aspect), image.height), Image.Resampling.BICUBIC)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    signs = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist() if matrix else (1, 0, 0, 1)
    return pixels.turned(image, _ORIENTATIONS.get(tuple(signs), 1))
