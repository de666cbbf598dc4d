"""Reads the parts of one message: text, reasoning, and images, documents and videos with their size and timing."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...data.conversation import Part, Resize, Role
from ...errors import RowError
from ...media.image_sources import FrameList, Video, VideoFile
from ...system import limits
from ..columns import listed, plain
from ..kinds import is_frame
from ..media_finder import MediaFinder
from ..values import as_text, image_values, is_blank, looks_like_list, native

_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64")
_TEXT_KEYS = ("text", "content", "value")
SIZE_KEYS = ("resized_width", "resized_height", "min_pixels", "max_pixels")
_TEXT_KINDS, _IMAGE_KINDS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
_VIDEO_KINDS = ("video", "video_url", "input_video")
_VIDEO_KEYS = ("video", "video_url", "bytes", "path", "url", "value")
_FILE_KINDS = ("file", "input_file", "document", "document_url", "pdf")
_FILE_KEYS = ("file_data", "file_url", "document_url", "file", "document", "pdf", "bytes", "path", "url", "data")
_FILE_LABELS = ("filename", "document_name", "media_type", "format")
_REASONING_KINDS = ("thinking", "reasoning")
_ASIDE_KEYS = ("index", "annotations", "cache_control", "loss", "loss_scale", "loss_weight", "train")
_PART_KEYS = frozenset(("type", *_ASIDE_KEYS, *_TEXT_KEYS, *_IMAGE_KEYS, *_REASONING_KINDS))
_LOW_DETAIL = 512 * 512  # pixels, for OpenAI's "detail": "low"
SPAN_KEYS = ("video_start", "video_end")
_RATE_KEYS = ("fps", "sample_fps")
_VIDEO_FILE_KEYS = ("bytes", "path", "url")


class VideoTiming(NamedTuple):
    """A timing says which seconds of a video to take, and at what rate."""

    fps: float | None = None
    start: float = 0  # seconds
    end: float | None = None

    @staticmethod
    def of(video: Video) -> "VideoTiming":
        return (
            VideoTiming(video.fps, video.start, video.end) if isinstance(video, VideoFile) else VideoTiming(video.fps)
        )

    def applied(self, video: Video) -> Video:
        """Returns the video with this timing. What it leaves open stays as the video has it."""
        fps = self.fps or video.fps
        if isinstance(video, VideoFile):
            has_span = self.start or self.end
            return replace(video, fps=fps, start=self.start, end=self.end) if has_span else replace(video, fps=fps)
        assert isinstance(video, FrameList)
        if self.start or self.end:
            cause = "video_start or video_end is given for a list of frames"
            raise RowError("invalid timing", cause, "list only the frames that are wanted")
        return replace(video, fps=fps)


@dataclass(frozen=True, slots=True)
class Placeholder:
    """A placeholder stands for the next of the row's images, or of its videos."""

    is_video: bool = False
    timing: VideoTiming = field(default_factory=VideoTiming)


@dataclass(slots=True)
class Draft:
    """A draft is a turn whose images are not yet placed."""

    role: Role
    parts: list[Part | Placeholder]
    tagged: bool = False  # the content was one string, in which <image> is a placeholder
    context_only: bool = False
    reasoning: str = ""
    sizes: list[Resize | None] = field(default_factory=list)  # the sizes of its last images
    unread: list[str] = field(default_factory=list)  # the keys that hold something and were not read
    is_stand_in: bool = False  # it stands in for an answer that the row lacks


def present(mapping: Mapping[Any, Any], media: MediaFinder) -> dict[str, Any]:
    """Returns the keys that are set and not ignored. Arrow gives every message the keys of all others, as nulls."""
    found = {plain(key): value for key, value in mapping.items() if value is not None}
    if media.reading.options.ignore:
        return {key: value for key, value in found.items() if not media.reading.unused_inputs.is_ignored(key)}
    return found


def unread_keys(rest: Mapping[str, Any]) -> list[str]:
    """Returns the keys that ask for something. A weight of 1, or a "train" that is true, does not."""
    return [key for key, value in rest.items() if not is_blank(native(value)) and native(value) not in (1, "1")]


def is_parts(content: Any) -> bool:
    """Tells content parts from an answer that happens to be JSON."""
    items = content if isinstance(content, list) else [content]
    parts = [
        {plain(key) for key, value in item.items() if value is not None} for item in items if isinstance(item, Mapping)
    ]
    if not parts:
        return isinstance(content, list) and all(isinstance(item, str) for item in content)
    kinds = [item.get("type") for item in items if isinstance(item, Mapping)]
    known = (*_TEXT_KINDS, *_IMAGE_KINDS, *_REASONING_KINDS)
    if isinstance(kinds[0], str) and kinds[0] in known:
        is_data = "value" in parts[0] and not all(kind in known for kind in kinds)  # such as a form's typed fields
        return parts[0] <= _PART_KEYS and not is_data
    return isinstance(content, list) and len(parts[0]) == 1 and parts[0] <= {"text", "image"}


def draft(role: Role, content: Any, media: MediaFinder) -> Draft:
    content = native(content)
    if isinstance(content, str):
        return Draft(role, [content], tagged=True)
    if not isinstance(content, list | Mapping) or (role == "assistant" and not is_parts(content)):
        return Draft(role, [as_text(content, f"the {role}'s message")])
    result = Draft(role, [])
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            result.parts.append(part)
        elif isinstance(part, Mapping):
            _add_part(result, present(part, media), media)
        else:
            result.parts.append(media.source(part))
            result.sizes.append(None)
    return result


def _add_part(result: Draft, part: dict[str, Any], media: MediaFinder) -> None:
    image_key = _first_set(part, _IMAGE_KEYS)
    if "type" not in part and image_key and not is_blank(part.get("text")):
        raise RowError("malformed message", "a part has both text and an image", "make them two parts")
    keys = list(part)
    kind = as_text(part.pop("type", None), "a part's type").strip().lower()
    kind = kind or ("image" if image_key else "text" if "text" in part else "video" if "video" in part else "")
    if kind in _IMAGE_KINDS:
        _add_image(result, part, image_key or ("value" if not is_blank(part.get("value")) else None), media)
    elif kind in _VIDEO_KINDS:
        _add_video(result, part, media)
    elif kind in _FILE_KINDS:
        _add_file(result, part, media)
    elif kind in _TEXT_KINDS or (kind in _REASONING_KINDS and result.role == "assistant"):
        key = next((key for key in (*_TEXT_KEYS, kind) if key in part), None)
        if key is None:
            raise RowError("malformed message", "a text part has no text", 'write it as {"type": "text", "text": ...}')
        text = as_text(part.pop(key), "a text part")
        if kind in _TEXT_KINDS:
            result.parts.append(text)
        else:
            result.reasoning += text
    else:
        cause = f"a part has the type {kind[:40]!r}" if kind else f"a part has no type (its keys are {listed(keys)})"
        raise RowError("unsupported content", cause, "use only text, image, video and file parts")
    if part:
        result.unread += unread_keys({key: value for key, value in part.items() if not _is_unset(value)})


def _add_image(result: Draft, part: dict[str, Any], key: str | None, media: MediaFinder) -> None:
    image = part.pop(key) if key else None
    if image is None and isinstance(part.get("source"), Mapping):  # as Anthropic's messages have it
        source = part.pop("source")
        image = f"data:;base64,{source['data']}" if source.get("data") else source
    result.parts.append(Placeholder() if image is None else media.source(image))
    detail = image.get("detail", part.get("detail")) if isinstance(image, Mapping) else part.get("detail")
    if detail == "low" and not media.reading.unused_inputs.is_ignored("detail"):
        part.setdefault("max_pixels", _LOW_DETAIL)
    result.sizes.append(take_size(part) if part else None)


def _add_video(result: Draft, part: dict[str, Any], media: MediaFinder) -> None:
    key = _first_set(part, _VIDEO_KEYS)
    if key is None and part.get("video") == []:
        raise RowError("not a video", "a video part has an empty list of frames", "give a file, or its pictures")
    video = one_video(part.pop(key), media, part) if key else None
    timing = take_timing(part)
    result.parts.append(timing.applied(video) if video else Placeholder(True, timing))
    result.sizes.append(take_size(part))


def _add_file(result: Draft, part: dict[str, Any], media: MediaFinder) -> None:
    """Adds a PDF part. OpenAI wraps the file's keys in `file`, and Anthropic in `source`."""
    for wrapper in ("file", "source", "document", "document_url", "pdf"):
        if isinstance(part.get(wrapper), Mapping):
            part.update(present(part.pop(wrapper), media))
    if part.pop("type", None) in ("text", "content"):
        raise RowError("unsupported content", "a document part holds text, not a PDF", "write it as a text part")
    key = _first_set(part, _FILE_KEYS)
    if key is None and not is_blank(part.get("file_id")):
        cause = "a file part has only a file_id, which names an upload on another server"
        raise RowError("unsupported content", cause, "give the file itself, as file_data or as a path")
    if key in ("file_data", "data") and isinstance(part[key], str) and not set(part[key][:200]) & set(":."):
        part[key] = f"data:;base64,{part[key]}"
    for label in (*_FILE_LABELS, *(["path"] if key == "bytes" else [])) if key else ():
        part.pop(label, None)
    _add_image(result, part, key, media)


def _first_set(part: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in part and not _is_unset(part[key])), None)


def take_size(cells: dict[str, Any]) -> Resize | None:
    """Returns the size that an image's keys ask for, and removes those keys."""
    numbers = []
    for key in SIZE_KEYS:
        value = native(cells.pop(key, None))
        text = str(value).strip().removesuffix(".0")
        if not is_blank(value) and not (text.isdecimal() and len(text) < 13 and int(text)):
            raise RowError("invalid size", f"{key} is {reprlib.repr(value)}", "write a whole number of pixels")
        numbers.append(None if is_blank(value) else int(text))
    size = Resize(*numbers)
    if (size.width is None) != (size.height is None) or max(size.width or 0, size.height or 0) > limits.MAX_IMAGE_SIDE:
        cause = f"resized_width is {size.width} and resized_height is {size.height}"
        raise RowError("invalid size", cause, f"give both, each up to {limits.MAX_IMAGE_SIDE:,}")
    return size if any(numbers) else None


def _is_unset(value: Any) -> bool:
    return all(cell is None for cell in value.values()) if isinstance(value, Mapping) else is_blank(value)


def take_timing(cells: dict[str, Any]) -> VideoTiming:
    """Returns the timing that a video's keys ask for, and removes those keys."""
    rates = {rate for key in _RATE_KEYS if (rate := _take_number(cells, key, "frames a second")) is not None}
    start, end = (_take_number(cells, key, "seconds") for key in SPAN_KEYS)
    if len(rates) > 1:
        raise RowError("invalid timing", "fps and sample_fps differ", "give one of them")
    if end is not None and end <= (start or 0):
        cause = f"video_start is {start or 0:g} and video_end is {end:g}"
        raise RowError("invalid timing", cause, "give an end that is after the start")
    return VideoTiming(next(iter(rates), None), start or 0, end)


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


def cell_videos(cell: Any, media: MediaFinder, unread: dict[str, Any]) -> list[Video]:
    """Returns a cell's videos, and puts the keys that it does not read in `unread`. A list of pictures is one video."""
    items = image_values(cell)
    is_list = isinstance(native(cell), list) or looks_like_list(cell)
    is_one = is_list and items and all(map(is_frame, items))
    return [one_video(item, media, unread) for item in ([items] if is_one else items)]


def one_video(value: Any, media: MediaFinder, unread: dict[str, Any]) -> Video:
    value = native(value)
    if not isinstance(value, Mapping):
        return media.video(value)
    rest = {plain(key): cell for key, cell in value.items() if cell is not None}
    file = {key: rest.pop(key) for key in _VIDEO_FILE_KEYS if key in rest}
    if not file:
        raise RowError("not a video", f"{reprlib.repr(value)} is not a video", "give its path, URL or bytes")
    video = take_timing(rest).applied(media.video(file if "bytes" in file else next(iter(file.values()))))
    unread.update(rest)
    return video
