"""This module decodes a video file's frames, upright, through PyAV. One frame is in memory at a time.

A phone varies its frame rate with the light. Such a clip is read as if it had its usual rate throughout: frame i is the
one on screen at i / fps seconds. Where the rate is constant, that is the file's own frame i.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from ..errors import RowError
from . import pixels
from .image_sources import ImageSource, VideoFile

# Only these are opened, since FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,ogg,flv,gif,apng"
_HIGHEST_FPS = 240
# This maps the signs of a display matrix's first two rows to an EXIF orientation.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    **{(1, 0, 0, 1): 1, (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4},
    **{(0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8},
}

PQ, HLG = 16, 18  # FFmpeg's numbers for the two transfer functions, which are those of ITU-T H.273
_WHITE_NITS = 203  # the brightness of white paper
_KNEE = 0.75  # light above this share of white is compressed, so that highlights keep some detail
_TABLE_POINTS = 33  # on each axis of the tone-mapping table
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


class Timeline(NamedTuple):
    """Maps the frames of a clip at a constant rate to the time stamps in its file."""

    fps: float
    shown: np.ndarray  # (frames,) the time stamp of the file's frame that is on screen at each step
    keyframes: np.ndarray  # time stamps at which decoding can start
    is_counted: bool  # the file's stamps cannot be trusted, so frames are known by their numbers


def inspect_clip(video: VideoFile) -> tuple[Image.Image, int, float]:
    """Returns a clip's first frame, and the number and rate of its frames. Only that frame is decoded."""
    timeline = _timeline(video)
    (first,) = _decoded(video, timeline, [0])
    return first, len(timeline.shown), timeline.fps


def is_hdr(video: VideoFile) -> bool:
    with _opened(video.file) as (_, stream):
        return stream.codec_context.color_trc in (PQ, HLG)


def frames_of(video: VideoFile, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Yields the frames with these numbers, which must be in rising order and may repeat."""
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
    """Builds the timeline from the file's packets, since the number of frames that it states may be wrong."""
    stamps, keyframes, last_end = [], [], 0
    reached = 0.0  # the latest second that any stream reaches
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
        is_counted = None in stamps or container.format.name == "avi"  # AVI stamps in the order of decoding
    if not stamps:
        raise _damaged(file, "it has no frames")
    ordered = np.arange(len(stamps)) if is_counted else np.sort(stamps)
    seconds = ordered / stated_rate if is_counted else (ordered - ordered[0]) * tick
    if stated_seconds > max(reached, seconds[-1]) + max(np.diff(seconds).max(initial=0), 1):
        raise _damaged(file, f"it holds {reached:.1f} of its {stated_seconds:.1f} seconds")
    if is_counted:
        return Timeline(stated_rate, ordered, ordered[:1], True)
    fps, shown = _constant_rate(seconds, (last_end - ordered[0]) * tick, stated_rate)
    return Timeline(fps, ordered[shown], np.sort([key for key in keyframes if key is not None]), False)


def _constant_rate(seconds: np.ndarray, length: float, stated_rate: float) -> tuple[float, np.ndarray]:
    """Returns a constant rate for frames at these times, and which is on screen in the middle of each step."""
    numbers = np.arange(len(seconds))
    if np.abs(seconds * stated_rate - numbers).max() < 0.5 and length * stated_rate < len(seconds) + 1.5:
        return stated_rate, numbers
    gaps = np.diff(seconds, append=max(length, seconds[-1]))
    usual_gap = max(float(np.median(gaps)), 1 / _HIGHEST_FPS)
    middles = (np.arange(round(max(length, seconds[-1] + usual_gap) / usual_gap)) + 0.5) * usual_gap
    return 1 / usual_gap, np.searchsorted(seconds, middles) - 1


def _decoded(video: VideoFile, timeline: Timeline, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """Decodes forward to each wanted frame, and seeks instead where a keyframe lies on the way."""
    with _opened(video.file) as (container, stream):
        has_index = "mp4" in container.format.name or "matroska" in container.format.name
        frames, frame, reached = container.decode(stream), None, None
        for wanted in timeline.shown[list(numbers)].tolist():
            passed = timeline.keyframes[timeline.keyframes <= wanted]
            if has_index and len(passed) > 1 and (reached is None or passed[-1] > reached):
                frames, reached = _frames_from_keyframe(container, stream, timeline.keyframes, wanted), None
            while reached is None or reached < wanted:
                frame = next(frames, None)
                if frame is None or (frame.pts is None and not timeline.is_counted):
                    raise _damaged(video.file, "a frame cannot be decoded")
                reached = frame.pts if not timeline.is_counted else 0 if reached is None else reached + 1
            yield _upright(frame, float(stream.sample_aspect_ratio or 1), stream.codec_context.color_trc)


def _frames_from_keyframe(container: Any, stream: Any, keyframes: np.ndarray, wanted: int) -> Iterator[Any]:
    """Seeks, and returns frames from no later than `wanted`. In HEVC, that can take an earlier keyframe."""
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
    image = pixels.stretched(_tone_mapped(image, transfer), pixel_aspect)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    signs = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist() if matrix else (1, 0, 0, 1)
    return pixels.turned(image, _ORIENTATIONS.get(tuple(signs), 1))


def _tone_mapped(image: Image.Image, transfer: int) -> Image.Image:
    """Converts an HDR frame to the colours of an ordinary screen, by the steps of ITU-R BT.2100 and BT.2408.

    An iPhone records HLG in BT.2020's colours. Taken for ordinary video, such a frame looks grey and flat.
    """
    return image.filter(_tone_table(transfer)) if transfer in (PQ, HLG) else image


@cache
def _tone_table(transfer: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, _TABLE_POINTS)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], axis=-1)  # red varies fastest
    nits = _pq_light(signal) if transfer == PQ else _hlg_light(signal)
    light = (nits / _WHITE_NITS @ _TO_BT709.T).clip(min=0)  # (points, points, points, 3)
    brightest = light.max(axis=-1, keepdims=True).clip(min=_KNEE)  # all three are scaled alike, which keeps the hue
    light *= (_KNEE + (1 - _KNEE) * np.tanh((brightest - _KNEE) / (1 - _KNEE))) / brightest
    return ImageFilter.Color3DLUT(_TABLE_POINTS, (light ** (1 / 2.4)).astype(np.float32))  # type: ignore[arg-type]


def _pq_light(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_light(signal: np.ndarray) -> np.ndarray:
    """Returns the light, in nits, that a screen of 1,000 nits shows for an HLG signal."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2
