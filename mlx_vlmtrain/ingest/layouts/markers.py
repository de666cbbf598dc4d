"""Images and videos that a row's text points to: a marker in any family's spelling, or a path."""

import re
from collections.abc import Callable, Sequence

from ...data.conversation import Part
from ...errors import RowError
from ...media.images import ImageSource
from ...media.videos import Video
from ..kinds import IMAGE_SUFFIXES, is_image, kind_named
from ..pictures import Pictures
from .parts import Draft, Slot


def _spaced(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:\r?\n)?(?:{pattern})(?:\r?\n)?")  # the line break beside a marker is spacing, not text


_WHOLE_MARKUP = (
    r"<\|vision_start\|>(?:<\|image_pad\|>|<image>)+<\|vision_end\|>",
    r"<\|begin_of_image\|>(?:<\|image\|>)+<\|end_of_image\|>",
    r"<\|IMAGE_START\|>(?:<\|IMAGE_PLACEHOLDER\|>)+<\|IMAGE_END\|>",
    r"<start_of_image>(?:<image_soft_token>)+<end_of_image>",
    r"<[iI]mg>(?:<ImageHere>|<image>|(?:<IMG_CONTEXT>)+)?</[iI]mg>",
    r"\(?<image>\./</image>\)?",
)
_TOKENS = (
    r"<\|image\|>|<\|image_pad\|>|<start_of_image>|<image_soft_token>|<image_placeholder>|<ImageHere>|<IMG_CONTEXT>",
    r"\[IMG\]|<img>|<IMAGE>|<Image>",
)
# These mean an image even in a row that has none. A lone token there is only text about a token.
_CERTAIN = _spaced("|".join([*_WHOLE_MARKUP, "<image>"]))
_POSSIBLE = _spaced("|".join(_TOKENS))
_NUMBERED = _spaced(r"<\|?(?:image|img)[ _]?(\d{1,3})\|?>")
_VIDEO_MARKERS = (
    r"<\|vision_start\|>(?:<\|video_pad\|>|<video>)+<\|vision_end\|>",
    r"<\|begin_of_video\|>(?:<\|video\|>)+<\|end_of_video\|>",
    r"<\|VIDEO_START\|>(?:<\|VIDEO_PLACEHOLDER\|>)+<\|VIDEO_END\|>",
    r"<[vV]ideo>(?:<VideoHere>)?</[vV]ideo>|\(?<video>\./</video>\)?",
    r"<video>|<Video>|<VIDEO>|<\|video\|>|<\|video_pad\|>|<video_placeholder>|<VideoHere>",
)
_VIDEO = _spaced("|".join(_VIDEO_MARKERS))  # in a row with no video it is text, as in a question about HTML
_NUMBERED_VIDEO = _spaced(r"<\|?video[ _]?(\d{1,3})\|?>")
_WRAPPED_VIDEO = _spaced(r"<video>([^<>\n]+)</video>")
_WRAPPED_PATH = _spaced(r"<img>([^<>\n]+)</img>|<image>([^<>\n]+)</image>|<\|vision_start\|>([^<>\n]+)<\|vision_end\|>")
# These may be quoted code or a mere name, so they count only if the file is there.
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LOOSE_PATH = _spaced(
    r"!\[[^\]\n]{0,200}\]\(([^)\n]{1,500})\)|<img\b[^<>]{0,200}?src=[\"']([^\"'\n]{1,500})[\"'][^<>]{0,200}>"
    rf"|(?<![^\s\"'(\[:])([^\s\"'()\[\]<>:]{{1,500}}(?i:{_SUFFIX}))(?![\w/])"
)


def marks_a_video(drafts: list[Draft]) -> bool:
    texts = (part for draft in drafts if draft.tagged and draft.role == "user" for part in draft.parts)
    return any(_VIDEO.search(text) or _NUMBERED_VIDEO.search(text) for text in texts if isinstance(text, str))


def expand_markers(
    drafts: list[Draft], images: Sequence[ImageSource], videos: Sequence[Video], pictures: Pictures
) -> None:
    """For a row with no image or video parts. Only messages that were plain strings are searched."""
    for tag in ("<image>", "<video>") if videos else ("<image>",):
        for draft in drafts:
            if draft.tagged and draft.role != "user" and tag in str(draft.parts[0]):
                cause = f"the {draft.role}'s message holds {tag}, which could be a placeholder or text"
                fix = 'move it to a user message, or keep it as text by writing [{"type": "text", "text": ...}]'
                raise RowError("ambiguous placeholder", cause, fix)
    asked = [draft for draft in drafts if draft.tagged and draft.role == "user"]
    text = "".join(str(draft.parts[0]) for draft in asked)
    if videos or "<video>" in text:
        _expand_videos(asked, text, videos, pictures)
    if images and "<" not in text and "[" not in text:  # most rows
        return

    def wrapped(path: str) -> ImageSource | None:
        is_file = is_image(path) or "://" in path or (kind_named(path) and pictures.exists(path))
        return pictures.source(path) if is_file else None

    def loose(path: str) -> ImageSource | None:
        return pictures.source(path) if is_image(path) and pictures.exists(path) else None

    found = _replace(asked, _WRAPPED_PATH, wrapped) + _replace(asked, _CERTAIN, lambda _: Slot())
    if found:
        return
    if not images:
        _replace(asked, _LOOSE_PATH, loose)
    elif not _replace(asked, _POSSIBLE, lambda _: Slot()):
        _place_numbered(asked, text, images, "image")


def _expand_videos(asked: list[Draft], text: str, videos: Sequence[Video], pictures: Pictures) -> None:
    def wrapped(path: str) -> Video | None:
        return pictures.video(path) if kind_named(path) == "video" and (videos or pictures.exists(path)) else None

    found = _replace(asked, _WRAPPED_VIDEO, wrapped)
    if videos and not found + _replace(asked, _VIDEO, lambda _: Slot(is_video=True)):
        _place_numbered(asked, text, videos, "video")
    elif not videos and not found and not pictures.reading.unused_inputs.is_ignored("video"):
        pictures.reading.unused_inputs.remark(
            "Some rows have <video> and no video, so the tag is trained as text. Name the column of videos with "
            "--columns video=NAME; --ignore video says that this is meant."
        )


def _place_numbered(asked: list[Draft], text: str, images: Sequence[ImageSource], kind: str) -> None:
    """Each goes where its number is first written. Later mentions only refer to it, and stay text."""
    pattern = _NUMBERED if kind == "image" else _NUMBERED_VIDEO
    numbers = [int(number) for number in pattern.findall(text)]
    first = 0 if 0 in numbers else 1
    waiting = dict(enumerate(images, first))
    if numbers and not waiting.keys() >= set(numbers):
        cause = f"the text names {kind} {max(numbers)}, and the row has {len(images)}"
        raise RowError("placeholder mismatch", cause, f"give one {kind} for each number")
    if numbers:
        _replace(asked, pattern, lambda number: waiting.pop(int(number), None))
        asked[0].parts[:0] = waiting.values()


def _replace(drafts: list[Draft], pattern: re.Pattern[str], image_for: Callable[[str], Part | Slot | None]) -> int:
    count = 0
    for draft in drafts:
        parts: list[Part | Slot] = []
        for part in draft.parts:
            done = 0
            for match in pattern.finditer(part) if isinstance(part, str) else ():
                image = image_for(match[match.lastindex or 0].strip())
                if image is not None:
                    parts += [match.string[done : match.start()], image]
                    done, count = match.end(), count + 1
            parts.append(part[done:] if isinstance(part, str) else part)
        draft.parts = parts
    return count
