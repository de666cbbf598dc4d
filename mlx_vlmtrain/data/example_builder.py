"""This module builds an example from a conversation, within the budgets of tokens.

Truncating a long row could cut through an image or an answer, so a row is never sliced.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from ..config import DEFAULT_MAX_VIDEO_TOKENS
from ..errors import InputError, RowError
from ..media.image_sources import FrameList, ImageSource, Video
from ..media.images import ImageInfo
from .conversation import Conversation, Resize, Turn
from .example import Example, PlacedImage, TokenSequence
from .grounding import with_boxes
from .image_processor import Geometry
from .render import Renderer, Transcript
from .video_processor import Clip, VideoGeometry

SHRINK_FLOOR = 64  # an image is not shrunk below this many tokens
VIDEO_FLOOR = 4  # a video's floor is this many times an image's


@dataclass(frozen=True)
class Capacity:
    """Holds the sizes that the network can index. MLX does not bounds-check a gather, so rows are checked first."""

    vocabulary: int
    context: int
    config_file: str
    context_key: str = "max_position_embeddings"


class VideoBudget(NamedTuple):
    fps: float | None = None  # None takes the model's own rate
    tokens: int = DEFAULT_MAX_VIDEO_TOKENS


@dataclass(frozen=True)
class BuiltExample:
    """Holds an example, and what had to change in its row to make it."""

    example: Example
    shrunk: bool
    dropped_exchanges: int
    lost_reasoning: bool


class ExampleBuilder:
    """Sizes a conversation's images, renders it, and makes it fit `max_seq_length`, without weights or pixels."""

    def __init__(
        self, renderer: Renderer, capacity: Capacity, max_seq_length: int, max_image_tokens: int, videos: VideoBudget
    ) -> None:
        self.renderer, self.image_processor, self.capacity = renderer, renderer.image_processor, capacity
        self.max_seq_length, self.max_image_tokens = max_seq_length, max_image_tokens
        self.videos = videos
        fewest = self.image_processor.fewest_image_tokens
        if max_image_tokens < fewest:
            raise InputError(
                f"--max-image-tokens is {max_image_tokens}, but this model makes at least {fewest} tokens of an "
                f"image. Use --max-image-tokens {fewest} or more."
            )
        self.geometry = lru_cache(maxsize=2**16)(self._geometry)

    def place(self, source: ImageSource, info: ImageInfo, size: Resize | None = None) -> PlacedImage:
        """Gives an image or a video the geometry that its own budget allows, whatever the length of its row."""
        if isinstance(source, Video):
            return PlacedImage(source, info, self.video_geometry(source, info, self.videos.tokens, size), size)
        return PlacedImage(source, info, self.geometry(info.width, info.height, self.max_image_tokens, size), size)

    def placed(self, turns: Sequence[Turn], infos: Mapping[ImageSource, ImageInfo]) -> list[PlacedImage]:
        return [self.place(source, infos[source], size) for turn in turns for source, size in turn.sized_images]

    def video_geometry(self, video: Video, info: ImageInfo, budget: int | None, size: Resize | None) -> VideoGeometry:
        video_processor, fps = self.renderer.video_processor(), video.fps or self.videos.fps
        if budget and budget < video_processor.fewest_tokens:
            raise InputError(
                f"--max-video-tokens is {budget}, but this model makes {video_processor.fewest_tokens} tokens of "
                f"one frame. Use --max-video-tokens {VIDEO_FLOOR * video_processor.fewest_tokens} or more."
            )
        clip_fps = info.fps or fps or video_processor.usual_fps
        clip = Clip(info.width, info.height, info.frames, clip_fps, isinstance(video, FrameList))
        return video_processor.video_geometry(clip, fps, budget, size)

    def prompt(self, turns: Sequence[Turn], images: Sequence[PlacedImage], thinking: bool = False) -> TokenSequence:
        """Returns the tokens that the model is given when it is to answer `turns`."""
        sequence = self.renderer.tokenize(self.renderer.prompt(turns, thinking), images)
        self._check_capacity(sequence)
        return sequence

    def encode(
        self,
        conversation: Conversation,
        infos: Mapping[ImageSource, ImageInfo],
        reserved: int = 0,
        thinking: bool = False,
    ) -> BuiltExample:
        """Builds the example for a conversation, or raises RowError if it cannot fit.

        A row that is too long first has its images shrunk, and then loses whole exchanges from its end.

        For rollouts, `reserved` tokens must fit after the prompt, in place of the row's own answer. With `thinking`,
        that prompt is the one that lets the model think, which can be longer.
        """
        images = self.placed(conversation.turns, infos)
        ends = [index + 1 for index, turn in enumerate(conversation.turns) if turn.is_target]

        @cache
        def without(dropped: int) -> BuiltExample:
            return self._build_through(conversation, ends[-1 - dropped], dropped, images, reserved, thinking)

        def fits(dropped: int) -> bool:
            return _needed_length(without(dropped).example, reserved) <= self.max_seq_length

        # Each try renders every exchange that it keeps, so the number to drop is found by bisection.
        built = without(0 if fits(0) else bisect_left(range(len(ends) - 1), True, key=fits))
        length = _needed_length(built.example, reserved)
        if length > self.max_seq_length:
            raise RowError(
                "too long",
                f"it needs {length} tokens at the least{_pages_note(images)}, and --max-seq-length is "
                f"{self.max_seq_length}",
                f"use --max-seq-length {length} or more, or {_fewer_pages_fix(images) or 'shorten the row'}"
                + _shorter_answers_fix(reserved),
            )
        for sequence in built.example.sequences:
            self._check_capacity(sequence, reserved)
        return built

    def with_row(self, example: Example, row: Conversation) -> Example:
        """Builds the example of a row that differs only in its text, with the same images, or raises RowError."""
        transcripts = self.renderer.transcripts(row.turns)
        example = Example(row, tuple(self.renderer.tokenize(item, example.images) for item in transcripts))
        for sequence in example.sequences:
            self._check_capacity(sequence)
        return example

    def _build_through(
        self,
        conversation: Conversation,
        end: int,
        dropped: int,
        images: list[PlacedImage],
        reserved: int,
        thinking: bool,
    ) -> BuiltExample:
        """Builds the example for the turns before `end`, which leaves out `dropped` exchanges."""
        if end < len(conversation.turns):
            others = () if dropped else conversation.other_answers
            conversation = replace(conversation, turns=conversation.turns[:end], other_answers=others)
        transcripts = self._transcripts(conversation, thinking)
        example = self._fit(conversation, transcripts, images, reserved, thinking)
        shrunk = any(new.geometry != old.geometry for new, old in zip(example.images, images))
        return BuiltExample(example, shrunk, dropped, any(item.lost_reasoning for item in transcripts))

    def _geometry(self, width: int, height: int, budget: int | None, size: Resize | None = None) -> Geometry:
        if size:
            return self.image_processor.sized_geometry(width, height, budget, size)
        return self.image_processor.geometry(width, height, budget)

    def _transcripts(self, conversation: Conversation, thinking: bool) -> list[Transcript]:
        transcripts = self.renderer.transcripts(conversation.turns, thinking)
        if conversation.rejected:
            transcripts += self.renderer.transcripts((*conversation.turns[:-1], conversation.rejected))
        return transcripts

    def _fit(
        self,
        conversation: Conversation,
        transcripts: list[Transcript],
        images: list[PlacedImage],
        reserved: int,
        thinking: bool,
    ) -> Example:
        """Returns the example with the largest images that fit, or with the smallest allowed if none do."""

        def build(placed: list[PlacedImage]) -> Example:
            # A box's coordinates can depend on the image's size, so boxes are written anew for each size.
            written = with_boxes(conversation, placed, self.image_processor)
            texts = transcripts if written is conversation else self._transcripts(written, thinking)
            return Example(written, tuple(self.renderer.tokenize(item, placed) for item in texts))

        example = build(images)
        if _needed_length(example, reserved) <= self.max_seq_length:
            return example
        return build(self._shrunk(images, lambda placed: _needed_length(build(placed), reserved)))

    def _shrunk(self, images: Sequence[PlacedImage], length: Callable[[list[PlacedImage]], int]) -> list[PlacedImage]:
        """Shrinks images until their row's `length` fits, or until they reach the floor.

        It bisects for the highest cap on an image's tokens that fits. So large images shrink, and small ones do not.
        """

        def capped(cap: int) -> list[PlacedImage]:
            return [image._replace(geometry=self._capped_geometry(image, cap)) for image in images]

        largest = max((image.geometry.tokens for image in images), default=0)
        caps = range(max(SHRINK_FLOOR, self.image_processor.fewest_image_tokens), largest)
        first_too_long = bisect_left(caps, True, key=lambda cap: length(capped(cap)) > self.max_seq_length)
        return capped(caps[max(first_too_long - 1, 0)]) if caps else list(images)

    def fitted_to(self, transcript: Transcript, images: Sequence[PlacedImage]) -> Sequence[PlacedImage]:
        """Returns the images, shrunk as they would be in a training row with this transcript."""

        def length(placed: Sequence[PlacedImage]) -> int:
            return self.renderer.tokenize(transcript, placed).length

        return images if length(images) <= self.max_seq_length else self._shrunk(images, length)

    def _capped_geometry(self, image: PlacedImage, cap: int) -> Geometry:
        if isinstance(image.source, Video):
            floor = VIDEO_FLOOR * max(SHRINK_FLOOR, self.renderer.video_processor().fewest_tokens)
            if image.geometry.tokens <= max(cap, floor):
                return image.geometry
            return self.video_geometry(image.source, image.info, max(cap, floor), image.size)
        # Sizes come in steps, so a cap at the floor can give fewer tokens than the floor.
        for budget in range(cap, image.geometry.tokens):
            geometry = self.geometry(image.info.width, image.info.height, budget, image.size)
            if geometry.tokens >= SHRINK_FLOOR:
                return geometry
        return image.geometry

    def _check_capacity(self, sequence: TokenSequence, reserved: int = 0) -> None:
        capacity = self.capacity
        length = sequence.prompt_length + reserved if reserved else sequence.length
        largest = int(sequence.ids.max())
        if largest >= capacity.vocabulary:
            raise RowError(
                "token past the embedding",
                f"the tokenizer (tokenizer.json) gives id {largest} for {self.renderer.vocabulary.token(largest)!r}, "
                f"but the embedding has {capacity.vocabulary} entries (vocab_size in {capacity.config_file})",
                "use the tokenizer files that belong to these weights",
            )
        if length > capacity.context:
            fewer = _fewer_pages_fix(sequence.images) or "fewer or smaller images"
            raise RowError(
                "past the context",
                f"it has {length} tokens{_pages_note(sequence.images)}, but the model's context is {capacity.context} "
                f"({capacity.context_key} in {capacity.config_file})",
                f"use --max-seq-length {capacity.context}, or {fewer}" + _shorter_answers_fix(reserved),
            )


def _needed_length(example: Example, reserved: int) -> int:
    return example.sequences[0].prompt_length + reserved if reserved else example.length


def _pages_note(images: Sequence[PlacedImage]) -> str:
    pages = sum(image.is_page for image in images)
    return f", with its {pages:,} pages" if pages > 1 else ""


def _fewer_pages_fix(images: Sequence[PlacedImage]) -> str:
    return "choose pages, as in file.pdf#page=1-4" if _pages_note(images) else ""


def _shorter_answers_fix(reserved: int) -> str:
    return f", or lower --max-completion-length, which takes {reserved} of them" if reserved else ""
