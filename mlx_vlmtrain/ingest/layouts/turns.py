"""Finishes drafts into turns: markers in the text become placeholders, images fill them, and the result is checked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...data.conversation import NO_ANSWER, Part, Resize, Turn
from ...data.tokens import final_answer
from ...errors import RowError
from ...media.image_sources import ImageSource, SpooledImage, Video
from ...system import limits
from ...system.console import counted
from ..kinds import IMAGE_SUFFIXES, is_image, kind_named
from ..media_finder import MediaFinder
from ..source import Reading, Used
from ..values import check_text, too_large
from .parts import Draft, Placeholder, VideoTiming


def finish(
    drafts: list[Draft],
    images: list[ImageSource],
    videos: list[Video],
    size: Resize | None,
    system: str,
    reading: Reading,
    media: MediaFinder,
) -> tuple[Turn, ...]:
    """Returns a row's turns. `size` is for the images that ask for none of their own."""
    texts = [part for draft in drafts for part in (*draft.parts, draft.reasoning) if isinstance(part, str)]
    if sum(map(len, texts)) + len(system) > limits.MAX_TEXT_CHARS:
        raise too_large(f"{limits.MAX_TEXT_CHARS:,} characters of text")
    check_text(system + "".join(texts))
    clips = [image for image in images if isinstance(image, Video)]  # as in a `file_name` column
    if clips and (_marks_a_video(drafts) or any(_is_video(part) for draft in drafts for part in draft.parts)):
        images = [image for image in images if not isinstance(image, Video)]
        videos = [*(clip for clip in clips if clip not in videos), *videos]
    if all(isinstance(part, str) for draft in drafts for part in draft.parts):
        _expand_markers(drafts, images, videos, media)  # in a row with image parts, "<image>" is only text
    _place(drafts, images, videos)
    turns = [_turn(draft, size) for draft in drafts]
    turns = [turn for turn in turns if turn.role != "system" or turn.images or turn.text.strip()]
    if reading.options.unanswered:
        last = turns.pop() if turns and turns[-1].role == "assistant" else NO_ANSWER
        own = NO_ANSWER if last.is_stand_in or not last.text.strip() else Turn("assistant", (last.text.strip(),))
        turns = [*(replace(turn, context_only=True) for turn in turns), own]
    elif reading.options.sampled and turns and turns[-1].role != "assistant":
        turns.append(NO_ANSWER)
    _add_prompt(turns, reading)
    if turns and turns[0].role != "system":
        system = system if system.strip() else reading.use(Used.SYSTEM)
        if system:
            turns.insert(0, Turn("system", (system,)))
    _check(turns)
    if reading.options.drops_reasoning:
        at = max(index for index, turn in enumerate(turns) if turn.is_target)
        turns[at] = replace(turns[at], parts=(*turns[at].images, final_answer(turns[at].text)), reasoning="")
    return tuple(turns)


def _turn(draft: Draft, size: Resize | None) -> Turn:
    parts = _joined(draft.parts)
    sizes: tuple[Resize | None, ...] = ()
    if size or any(draft.sizes):
        unsized = sum(not isinstance(part, str) for part in parts) - len(draft.sizes)
        sizes = tuple(own or size for own in (*[None] * unsized, *draft.sizes))
    return Turn(draft.role, parts, draft.context_only, draft.reasoning, sizes, draft.is_stand_in)


def _is_video(part: Part | Placeholder) -> bool:
    return part.is_video if isinstance(part, Placeholder) else isinstance(part, Video)


def _place(drafts: list[Draft], images: list[ImageSource], videos: list[Video]) -> None:
    """Fills the placeholders of images and of videos. A kind that has none goes first in the first question."""
    image_places: list[tuple[Draft, int]] = []
    video_places: list[tuple[Draft, int]] = []
    for draft in drafts:
        for i, part in enumerate(draft.parts):
            if not isinstance(part, str):
                (video_places if _is_video(part) and part not in images else image_places).append((draft, i))
    if videos and not images and not video_places and any(draft.parts[i] == Placeholder() for draft, i in image_places):
        cause = f"the row has 0 images for {counted(len(image_places), 'image placeholder')}, and none for its video"
        fix = "write <video> for a video, or let <image> stand for it by naming its column, as in --columns image=video"
        raise RowError("placeholder mismatch", cause, fix)
    unplaced = [*_fill(image_places, images, "image"), *_fill(video_places, videos, "video")]
    first = next((draft for draft in drafts if draft.role == "user"), None)
    if first:
        first.parts[:0] = unplaced


def _fill(places: list[tuple[Draft, int]], images: Sequence[ImageSource], kind: str) -> Sequence[ImageSource]:
    """Puts the images in their places, and returns them if there is no place for any."""
    if not places:
        return images
    given = [draft.parts[i] for draft, i in places]
    slots = [place for place, part in zip(places, given) if isinstance(part, Placeholder)]
    inline = [_identity(part) for part in given if isinstance(part, ImageSource)]
    spare = [image for image in images if _identity(image) not in inline] if inline else images
    if len(spare) == len(slots):  # an image that is given inline and at top level counts once
        for (draft, i), image in zip(slots, spare):
            draft.parts[i] = _in_place_of(draft.parts[i], image)
    elif len(images) == len(places):
        for (draft, i), part, image in zip(places, given, images):
            is_alike = isinstance(part, ImageSource) and isinstance(part.files[0], type(image.files[0]))
            if is_alike and isinstance(part, ImageSource) and _identity(part) != _identity(image):
                cause = f"a message has {part.name} where the row's {kind}s have {image.name}"
                raise RowError("placeholder mismatch", cause, f"give each {kind} in one place")
            if isinstance(part, Placeholder) or isinstance(
                image.files[0], SpooledImage
            ):  # packed data keeps its stale paths
                draft.parts[i] = _in_place_of(part, image)
    else:
        cause = f"the row has {counted(len(inline) + len(spare), kind)} for {counted(len(places), 'placeholder')}"
        raise RowError("placeholder mismatch", cause, f"give one <{kind}> tag or {kind} part for each {kind}, or none")
    return []


def _identity(image: ImageSource) -> object:
    """Returns what tells an image from others. A video is the same one whatever part of it is taken."""
    return image.files if isinstance(image, Video) else image


def _in_place_of(part: Part | Placeholder, image: ImageSource) -> ImageSource:
    if not isinstance(image, Video):
        return image
    timing = (
        part.timing
        if isinstance(part, Placeholder)
        else VideoTiming.of(part)
        if isinstance(part, Video)
        else VideoTiming()
    )
    return timing.applied(image)


def _joined(parts: list[Part | Placeholder]) -> tuple[Part, ...]:
    joined: list[Part] = []
    for part in parts:
        assert not isinstance(part, Placeholder)
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part:
            joined.append(part)
    return tuple(joined)


def _add_prompt(turns: list[Turn], reading: Reading) -> None:
    """Asks --prompt if nothing is asked before the first answer."""
    end = next((i for i, turn in enumerate(turns) if turn.role == "assistant"), 0)
    asked = [turn for turn in turns[:end] if turn.role == "user"]
    is_wordless = asked and turns[end - 1] is asked[-1] and not any(turn.text.strip() for turn in asked)
    prompt = reading.prompt() if is_wordless else None
    if prompt:
        if not any(turn.images for turn in asked):
            raise RowError("no question", "the row has neither a question nor an image", "add one of them")
        turns[end - 1] = Turn("user", (*asked[-1].images, prompt), sizes=asked[-1].sizes)


def _check(turns: list[Turn]) -> None:
    asked = trained = False
    for turn in turns:
        has_text, has_image = bool(turn.text.strip()), bool(turn.images)
        if turn.role == "user":
            asked = True
            if not has_text and not has_image:
                raise RowError("no question", "a user message is empty", "write the question, or remove the message")
        elif turn.is_target:
            trained = True
            if not has_text:
                raise RowError("no answer", "the answer is empty", "write the answer, or remove the row")
            if not asked:
                raise RowError("no question", "an answer comes before any user message", "start with the question")
    if not trained:
        raise RowError("no answer", "the row has no answer to train on", "add an assistant message, or remove the row")
    if turns[-1].role != "assistant":
        cause = f"the conversation ends with a {turns[-1].role} message that has no answer"
        raise RowError("no answer", cause, "add the answer, or remove that message")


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


def _marks_a_video(drafts: list[Draft]) -> bool:
    texts = (part for draft in drafts if draft.tagged and draft.role == "user" for part in draft.parts)
    return any(_VIDEO.search(text) or _NUMBERED_VIDEO.search(text) for text in texts if isinstance(text, str))


def _expand_markers(
    drafts: list[Draft], images: Sequence[ImageSource], videos: Sequence[Video], media: MediaFinder
) -> None:
    """Replaces markers, in any family's spelling, and paths in the messages that were plain strings."""
    for tag in ("<image>", "<video>") if videos else ("<image>",):
        for draft in drafts:
            if draft.tagged and draft.role != "user" and tag in str(draft.parts[0]):
                cause = f"the {draft.role}'s message holds {tag}, which could be a placeholder or text"
                fix = 'move it to a user message, or keep it as text by writing [{"type": "text", "text": ...}]'
                raise RowError("ambiguous placeholder", cause, fix)
    asked = [draft for draft in drafts if draft.tagged and draft.role == "user"]
    text = "".join(str(draft.parts[0]) for draft in asked)
    if videos or "<video>" in text:
        _expand_videos(asked, text, videos, media)
    if images and "<" not in text and "[" not in text:  # most rows
        return

    def wrapped(path: str) -> ImageSource | None:
        is_file = is_image(path) or "://" in path or (kind_named(path) and media.exists(path))
        return media.source(path) if is_file else None

    def loose(path: str) -> ImageSource | None:
        return media.source(path) if is_image(path) and media.exists(path) else None

    found = _replace(asked, _WRAPPED_PATH, wrapped) + _replace(asked, _CERTAIN, lambda _: Placeholder())
    if found:
        return
    if not images:
        _replace(asked, _LOOSE_PATH, loose)
    elif not _replace(asked, _POSSIBLE, lambda _: Placeholder()):
        _place_numbered(asked, text, images, "image")


def _expand_videos(asked: list[Draft], text: str, videos: Sequence[Video], media: MediaFinder) -> None:
    def wrapped(path: str) -> Video | None:
        return media.video(path) if kind_named(path) == "video" and (videos or media.exists(path)) else None

    found = _replace(asked, _WRAPPED_VIDEO, wrapped)
    if videos and not found + _replace(asked, _VIDEO, lambda _: Placeholder(is_video=True)):
        _place_numbered(asked, text, videos, "video")
    elif not videos and not found and not media.reading.unused_inputs.is_ignored("video"):
        media.reading.unused_inputs.remark(
            "Some rows have <video> and no video, so the tag is trained as text. Name the column of videos with "
            "--columns video=NAME; --ignore video says that this is meant."
        )


def _place_numbered(asked: list[Draft], text: str, images: Sequence[ImageSource], kind: str) -> None:
    """Puts each image where its number is first written. Later mentions only refer to it, and stay text."""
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


def _replace(
    drafts: list[Draft], pattern: re.Pattern[str], image_for: Callable[[str], Part | Placeholder | None]
) -> int:
    count = 0
    for draft in drafts:
        parts: list[Part | Placeholder] = []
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
