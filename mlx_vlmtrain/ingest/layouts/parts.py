"""The parts of one message: text, images, documents and videos with the size that they ask for, and reasoning."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...data.conversation import Part, Resize, Role
from ...errors import RowError
from ...system import limits
from ..columns import listed, plain
from ..pictures import Pictures
from ..values import as_text, is_blank, native
from .videos import Timing, one_video, take_timing

_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64")
_TEXT_KEYS = ("text", "content", "value")
SIZE_KEYS = ("resized_width", "resized_height", "min_pixels", "max_pixels")
_TEXT_KINDS, _IMAGE_KINDS = ("text", "input_text", "output_text"), ("image", "image_url", "input_image")
_VIDEO_KINDS, _VIDEO_KEYS = (
    ("video", "video_url", "input_video"),
    ("video", "video_url", "bytes", "path", "url", "value"),
)
_FILE_KINDS = ("file", "input_file", "document", "document_url", "pdf")
_FILE_KEYS = ("file_data", "file_url", "document_url", "file", "document", "pdf", "bytes", "path", "url", "data")
_FILE_LABELS = ("filename", "document_name", "media_type", "format")
_REASONING_KINDS = ("thinking", "reasoning")
_ASIDE_KEYS = ("index", "annotations", "cache_control", "loss", "loss_scale", "loss_weight", "train")
_PART_KEYS = frozenset(("type", *_ASIDE_KEYS, *_TEXT_KEYS, *_IMAGE_KEYS, *_REASONING_KINDS))
_LOW_DETAIL = 512 * 512  # pixels, for OpenAI's "detail": "low"


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for the next of the row's images, or of its videos."""

    is_video: bool = False
    timing: Timing = field(default_factory=Timing)


@dataclass(slots=True)
class Draft:
    """A turn whose images are not yet settled."""

    role: Role
    parts: list[Part | Slot]
    tagged: bool = False  # the content was one string, in which <image> is a placeholder
    context_only: bool = False
    reasoning: str = ""
    sizes: list[Resize | None] = field(default_factory=list)  # of its last images
    unread: list[str] = field(default_factory=list)  # keys that hold something
    is_stand_in: bool = False  # for an answer that the row lacks


def present(mapping: Mapping[Any, Any], pictures: Pictures) -> dict[str, Any]:
    """Arrow gives every message and part the keys of all the others, as nulls."""
    found = {plain(key): value for key, value in mapping.items() if value is not None}
    if pictures.reading.options.ignore:
        return {key: value for key, value in found.items() if not pictures.reading.unused_inputs.is_ignored(key)}
    return found


def unread_keys(rest: Mapping[str, Any]) -> list[str]:
    """A weight of 1, or a "train" that is true, asks for nothing."""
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


def draft(role: Role, content: Any, pictures: Pictures) -> Draft:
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
            _add_part(result, present(part, pictures), pictures)
        else:
            result.parts.append(pictures.source(part))
            result.sizes.append(None)
    return result


def _add_part(result: Draft, part: dict[str, Any], pictures: Pictures) -> None:
    image_key = _first_set(part, _IMAGE_KEYS)
    if "type" not in part and image_key and not is_blank(part.get("text")):
        raise RowError("malformed message", "a part has both text and an image", "make them two parts")
    keys = list(part)
    kind = as_text(part.pop("type", None), "a part's type").strip().lower()
    kind = kind or ("image" if image_key else "text" if "text" in part else "video" if "video" in part else "")
    if kind in _IMAGE_KINDS:
        _add_image(result, part, image_key or ("value" if not is_blank(part.get("value")) else None), pictures)
    elif kind in _VIDEO_KINDS:
        _add_video(result, part, pictures)
    elif kind in _FILE_KINDS:
        _add_file(result, part, pictures)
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


def _add_image(result: Draft, part: dict[str, Any], key: str | None, pictures: Pictures) -> None:
    image = part.pop(key) if key else None
    if image is None and isinstance(part.get("source"), Mapping):  # as Anthropic's messages have it
        source = part.pop("source")
        image = f"data:;base64,{source['data']}" if source.get("data") else source
    result.parts.append(Slot() if image is None else pictures.source(image))
    detail = image.get("detail", part.get("detail")) if isinstance(image, Mapping) else part.get("detail")
    if detail == "low" and not pictures.reading.unused_inputs.is_ignored("detail"):
        part.setdefault("max_pixels", _LOW_DETAIL)
    result.sizes.append(take_size(part) if part else None)


def _add_video(result: Draft, part: dict[str, Any], pictures: Pictures) -> None:
    key = _first_set(part, _VIDEO_KEYS)
    if key is None and part.get("video") == []:
        raise RowError("not a video", "a video part has an empty list of frames", "give a file, or its pictures")
    video = one_video(part.pop(key), pictures, part) if key else None
    timing = take_timing(part)
    result.parts.append(timing.applied(video) if video else Slot(True, timing))
    result.sizes.append(take_size(part))


def _add_file(result: Draft, part: dict[str, Any], pictures: Pictures) -> None:
    """OpenAI wraps the file's keys in `file`, and Anthropic in `source`."""
    for wrapper in ("file", "source", "document", "document_url", "pdf"):
        if isinstance(part.get(wrapper), Mapping):
            part.update(present(part.pop(wrapper), pictures))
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
    _add_image(result, part, key, pictures)


def _first_set(part: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in part and not _is_unset(part[key])), None)


def take_size(cells: dict[str, Any]) -> Resize | None:
    """Removes the keys that set an image's size."""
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
