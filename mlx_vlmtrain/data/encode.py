"""From a conversation to an example within the budgets, never cutting through an image or an answer."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..errors import InputError, RowError
from .boxes.grounding import with_boxes
from .conversation import Conversation, Resize, Turn
from .example import Example, PlacedImage, TokenSequence
from .imaging import Geometry
from .media.images import ImageInfo, ImageSource
from .render import Renderer, Transcript

SHRINK_FLOOR = 64  # tokens an image


@dataclass(frozen=True)
class Capacity:
    """What the network can index. MLX does not bounds-check a gather, so it is checked here."""

    vocabulary: int
    context: int
    config_file: str
    context_key: str = "max_position_embeddings"


@dataclass(frozen=True)
class Encoded:
    example: Example
    shrunk: bool
    dropped_exchanges: int
    lost_reasoning: bool


class Encoder:
    def __init__(self, renderer: Renderer, capacity: Capacity, max_seq_length: int, max_image_tokens: int) -> None:
        self.renderer, self.imaging, self.capacity = renderer, renderer.imaging, capacity
        self.max_seq_length, self.max_image_tokens = max_seq_length, max_image_tokens
        fewest = self.imaging.fewest_image_tokens
        if max_image_tokens < fewest:
            raise InputError(
                f"--max-image-tokens is {max_image_tokens}, but this model makes at least {fewest} tokens of an "
                f"image. Use --max-image-tokens {fewest} or more."
            )
        self.geometry = lru_cache(maxsize=2**16)(self._geometry)

    def place(self, source: ImageSource, info: ImageInfo, size: Resize | None = None) -> PlacedImage:
        return PlacedImage(source, info, self.geometry(info.width, info.height, self.max_image_tokens, size), size)

    def prompt(self, turns: Sequence[Turn], images: Sequence[PlacedImage], thinking: bool = False) -> TokenSequence:
        sequence = self.renderer.tokenize(self.renderer.prompt(turns, thinking), images)
        self._check_capacity(sequence)
        return sequence

    def encode(self, conversation: Conversation, infos: Mapping[ImageSource, ImageInfo], reserved: int = 0) -> Encoded:
        """Shrinks the images first, then drops whole exchanges from the end.

        With `reserved`, an answer of so many tokens must fit in place of the row's only one, which is never trained.
        """
        images = [
            self.place(source, infos[source], size) for turn in conversation.turns for source, size in turn.sized_images
        ]
        ends = [index + 1 for index, turn in enumerate(conversation.turns) if turn.is_target]
        tries: dict[int, Encoded] = {}

        def fits(dropped: int) -> bool:
            tries[dropped] = self._through(conversation, ends[-1 - dropped], dropped, images, reserved)
            return _needed(tries[dropped].example, reserved) <= self.max_seq_length

        # A search, since each try renders every exchange that it keeps.
        dropped = 0 if fits(0) else bisect_left(range(len(ends) - 1), True, key=fits)
        encoded = tries.get(dropped) or self._through(conversation, ends[-1 - dropped], dropped, images, reserved)
        length = _needed(encoded.example, reserved)
        if length > self.max_seq_length:
            raise RowError(
                "too long",
                f"it needs {length} tokens at the least, and --max-seq-length is {self.max_seq_length}",
                f"use --max-seq-length {length} or more, or shorten the row" + _shorter_answers(reserved),
            )
        for sequence in encoded.example.sequences:
            self._check_capacity(sequence, reserved)
        return encoded

    def _through(
        self, conversation: Conversation, end: int, dropped: int, images: list[PlacedImage], reserved: int
    ) -> Encoded:
        """With the turns before `end`."""
        if end < len(conversation.turns):
            others = () if dropped else conversation.other_answers
            conversation = replace(conversation, turns=conversation.turns[:end], other_answers=others)
        transcripts = self._transcripts(conversation)
        example = self._fit(conversation, transcripts, images, reserved)
        shrunk = any(new.geometry != old.geometry for new, old in zip(example.images, images))
        return Encoded(example, shrunk, dropped, any(item.lost_reasoning for item in transcripts))

    def _geometry(self, width: int, height: int, budget: int | None, size: Resize | None = None) -> Geometry:
        if size:
            return self.imaging.sized_geometry(width, height, budget, size)
        return self.imaging.geometry(width, height, budget)

    def _transcripts(self, conversation: Conversation) -> list[Transcript]:
        transcripts = self.renderer.transcripts(conversation.turns)
        if conversation.rejected:
            transcripts += self.renderer.transcripts((*conversation.turns[:-1], conversation.rejected))
        return transcripts

    def _fit(
        self, conversation: Conversation, transcripts: list[Transcript], images: list[PlacedImage], reserved: int
    ) -> Example:
        """The example with the largest images that fit, or with the smallest allowed if none do."""

        def build(placed: list[PlacedImage]) -> Example:
            written = with_boxes(conversation, placed, self.imaging)  # their numbers can depend on the image's size
            texts = transcripts if written is conversation else self._transcripts(written)
            return Example(written, tuple(self.renderer.tokenize(item, placed) for item in texts))

        def capped(cap: int) -> Example:
            return build([image._replace(geometry=self._shrink(image, cap)) for image in images])

        example = build(images)
        largest = max((image.geometry.tokens for image in images), default=0)
        caps = range(max(SHRINK_FLOOR, self.imaging.fewest_image_tokens), largest)
        if _needed(example, reserved) <= self.max_seq_length or not caps:
            return example
        first_too_long = bisect_left(caps, True, key=lambda cap: _needed(capped(cap), reserved) > self.max_seq_length)
        return capped(caps[max(first_too_long - 1, 0)])

    def _shrink(self, image: PlacedImage, cap: int) -> Geometry:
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
            raise RowError(
                "past the context",
                f"it has {length} tokens, but the model's context is {capacity.context} "
                f"({capacity.context_key} in {capacity.config_file})",
                f"use --max-seq-length {capacity.context}, or fewer or smaller images" + _shorter_answers(reserved),
            )


def _needed(example: Example, reserved: int) -> int:
    return example.sequences[0].prompt_length + reserved if reserved else example.length


def _shorter_answers(reserved: int) -> str:
    return f", or lower --max-completion-length, which takes {reserved} of them" if reserved else ""
