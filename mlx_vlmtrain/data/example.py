"""This module defines `Example`, which is a conversation as tokens and targets for one model.

An example holds no pixels. It knows how many tokens each image will become, which is enough to measure a batch, and
`pixels_of` decodes an image only when a batch needs it.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image

from ..errors import InputError
from ..media.documents import Pages
from ..media.image_sources import ImageSource, Video
from ..media.images import ImageInfo
from ..media.opening import open_frames, open_image, open_preview
from ..media.threads import room_to_decode
from .conversation import Conversation, Resize
from .image_processor import Crop, Geometry, ImageProcessor
from .video_processor import VideoGeometry
from .views import View

TOP_TOKENS = 20  # whose probabilities are kept of a teacher's, at each target


class PlacedImage(NamedTuple):
    """Pairs an image, a page or a video with the geometry in which this example shows it to the model."""

    source: ImageSource
    info: ImageInfo
    geometry: Geometry
    size: Resize | None = None  # the size that its row asks for
    view: View | None = None  # how --augment changes it

    @property
    def key(self) -> tuple[str, Geometry]:
        """Returns a key that is equal for images that give the same features."""
        return f"{self.info.digest} {self.view}" if self.view else self.info.digest, self.geometry

    @property
    def pixel_bytes(self) -> int:
        """Counts the bytes of what `pixels_of` returns."""
        crops = self.geometry.crops
        frames_each = -(-len(self.geometry.frames) // len(crops)) if isinstance(self.geometry, VideoGeometry) else 1
        return 3 * frames_each * sum(crop.width * crop.height for crop in crops)

    @property
    def is_video(self) -> bool:
        return isinstance(self.geometry, VideoGeometry)

    @property
    def is_page(self) -> bool:
        return self.info.is_drawn or isinstance(self.source, Pages)


class ExpandedSequence(NamedTuple):
    """Holds a sequence as the model reads it, with one entry for every token of every image."""

    tokens: np.ndarray  # (length,)
    is_target: np.ndarray  # (length,)
    image_index: np.ndarray  # (length,) which of the sequence's images a token stands for; -1 for text

    def sliced(self, start: int | None, stop: int | None) -> "ExpandedSequence":
        return ExpandedSequence(*(column[start:stop] for column in self))


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """Holds the tokens of a prompt and its answers, and says which are targets.

    A *run* is an unbroken stretch of image tokens. It is stored as a single placeholder, so that a large dataset stays
    small in memory, and `expand` restores it when a batch is packed.
    """

    ids: np.ndarray  # (text tokens + runs,)
    is_target: np.ndarray  # (text tokens + runs,) whether the loss counts the prediction of this token
    image_token_id: int
    images: tuple[PlacedImage, ...]
    length: int  # after `expand`
    targets: int  # how many there are
    # If top-p, top-k or min-p drew the targets: (targets, vocabulary / 8), a bit for each token that they left.
    support: np.ndarray | None = None

    @property
    def crops(self) -> list[Crop]:
        return [crop for image in self.images for crop in image.geometry.crops]

    @property
    def target_ids(self) -> list[int]:
        return self.ids[self.is_target].tolist()

    @property
    def runs(self) -> list[int]:
        return [run for image in self.images for run in image.geometry.runs]

    @property
    def written_ids(self) -> np.ndarray:
        """Returns `ids` with the model's video token in the placeholders of videos. `ids` has the image token."""
        if not any(image.is_video for image in self.images):
            return self.ids
        ids, geometries = self.ids.copy(), [image.geometry for image in self.images]
        placeholders = [
            item.video_processor.token_id if isinstance(item, VideoGeometry) else self.image_token_id
            for item in geometries
        ]
        ids[ids == self.image_token_id] = np.repeat(placeholders, [len(item.runs) for item in geometries])
        return ids

    @property
    def key(self) -> Hashable:
        """Returns a key that is equal for sequences of the same tokens and images."""
        return self.ids.tobytes(), *(image.key for image in self.images)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(self.key).encode())

    @property
    def prompt_length(self) -> int:
        """Counts the expanded tokens before the first target. It assumes that no image follows that target."""
        return self.length - (len(self.ids) - int(self.is_target.argmax()))

    @property
    def prompt(self) -> "TokenSequence":
        """Returns what comes before the first target, on the same assumption."""
        end = int(self.is_target.argmax())
        return replace(self, ids=self.ids[:end], is_target=self.is_target[:end], length=self.prompt_length, targets=0)

    def continued(self, tokens: Sequence[int]) -> "TokenSequence":
        """Returns this sequence followed by `tokens`, which become its only targets."""
        ids = np.concatenate([self.ids, np.array(tokens, np.int32)])
        is_target = np.arange(len(ids)) >= len(self.ids)
        length = self.length + len(tokens)
        return replace(self, ids=ids, is_target=is_target, length=length, targets=len(tokens), support=None)

    def dummy_completions(self, count: int, tokens: int) -> "tuple[TokenSequence, ...]":
        """Returns `count` distinct continuations of `tokens` tokens each, to measure rollouts before any exist."""
        return tuple(self.continued([self.image_token_id + 1 + number] * tokens) for number in range(count))

    def for_scoring(self) -> "TokenSequence":
        """Returns the sequence for a reward model: one added target makes its last token the only output."""
        return self.continued(self.ids[-1:].tolist())

    def expand(self) -> ExpandedSequence:
        """Repeats each placeholder to the length of its run, and the target mask along with it."""
        is_run = self.ids == self.image_token_id
        repeats = np.ones(len(self.ids), int)
        repeats[is_run] = self.runs
        image_index = np.full(len(self.ids), -1)
        image_index[is_run] = [index for index, image in enumerate(self.images) for _ in image.geometry.runs]
        return ExpandedSequence(
            *(np.repeat(column, repeats) for column in (self.written_ids, self.is_target, image_index))
        )


class TopLogprobs(NamedTuple):
    """Holds a teacher's distribution at each target: its likeliest tokens, and all the others as one outcome."""

    tokens: np.ndarray  # (targets, TOP_TOKENS) in no order; -1 is an empty place
    logprobs: np.ndarray  # (targets, TOP_TOKENS + 1), of which the last is that of all the others

    @classmethod
    def sure_of(cls, targets: Sequence[int]) -> "TopLogprobs":
        """Returns the distribution that leaves no doubt of these tokens, each in the first place."""
        tokens = np.full((len(targets), TOP_TOKENS), -1, np.int32)
        logprobs = np.full((len(targets), TOP_TOKENS + 1), -np.inf, np.float32)
        tokens[:, 0], logprobs[:, 0] = targets, 0
        return cls(tokens, logprobs)

    @classmethod
    def joined(cls, parts: Sequence["TopLogprobs"]) -> "TopLogprobs":
        return cls(*map(np.concatenate, zip(*parts)))

    def likeliest(self) -> list[int]:
        return self.tokens[np.arange(len(self.tokens)), self.logprobs[:, :-1].argmax(axis=1)].tolist()

    def within(self, vocabulary: int) -> "TopLogprobs":
        """Moves the tokens that a smaller table lacks, which are the padding of a larger one, among the others."""
        is_lacking = self.tokens >= vocabulary
        if not is_lacking.any():
            return self
        is_other = np.pad(is_lacking, [(0, 0), (0, 1)], constant_values=True)
        logprobs = np.where(is_other, -np.inf, self.logprobs)
        logprobs[:, -1] = np.logaddexp.reduce(np.where(is_other, self.logprobs, -np.inf), axis=1)
        return TopLogprobs(np.where(is_lacking, -1, self.tokens), logprobs)


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """An example is a conversation with its token sequences, of which there is usually one.

    A template that rewrites earlier turns, as by dropping their reasoning, gives a sequence for each version of the
    history. A preference pair has two: the chosen, then the rejected.
    """

    conversation: Conversation
    sequences: tuple[TokenSequence, ...]
    teacher_logprobs: TopLogprobs | None = None  # in distillation, for the targets of its one sequence

    @property
    def length(self) -> int:
        return max(sequence.length for sequence in self.sequences)

    @property
    def targets(self) -> int:
        return sum(sequence.targets for sequence in self.sequences)

    @property
    def images(self) -> tuple[PlacedImage, ...]:
        if len(self.sequences) == 1:
            return self.sequences[0].images
        return max((sequence.images for sequence in self.sequences), key=len)

    def with_views(self, views: Sequence[View | None]) -> "Example":
        """Returns the example with each image shown in its view. The tokens stay as they are."""

        def shown(sequence: TokenSequence) -> TokenSequence:
            return replace(sequence, images=tuple(own._replace(view=view) for own, view in zip(sequence.images, views)))

        return replace(self, sequences=tuple(map(shown, self.sequences)))


def examples_digest(examples: Sequence[Example]) -> str:
    """Returns a digest of what the model would see, so that moving or re-saving the data does not change it."""
    digest = xxhash.xxh3_64()
    for example in examples:
        for sequence in example.sequences:
            digest.update(sequence.ids.tobytes() + sequence.is_target.tobytes())
        digest.update("".join(f"{image.info.digest}{image.geometry.tokens}" for image in example.images).encode())
    return f"{len(examples)} rows, {digest.hexdigest()}"


def pixels_of(image: PlacedImage, image_processor: ImageProcessor) -> list[np.ndarray]:
    """Returns the bytes of each crop of an image or a video. It decodes them unless the spool has them."""
    # Features are cached under the content that was checked, so they must be made from that content.
    if image.source.content_digest() != image.info.digest:
        raise InputError(f"{image.source.name} changed after it was checked. Restore it, or start a new run.")
    if crops := image_processor.spool.get(image.key):
        return crops
    with room_to_decode(image.info.width * image.info.height):
        if isinstance(image.geometry, VideoGeometry):
            crops = image.geometry.video_processor.pixels(frames_of(image, image.geometry.frames), image.geometry)
        else:
            crops = image_processor.pixels(picture_of(image, image_processor), image.geometry)
    if _is_worth_keeping(image):
        image_processor.spool.put(image.key, crops)
    return crops


def keep_pixels(image: PlacedImage, picture: Image.Image, image_processor: ImageProcessor) -> None:
    """Puts the crops of a picture that the check had to decode in the spool, where `pixels_of` will find them."""
    if _is_worth_keeping(image) and image_processor.spool.has_room(image.pixel_bytes, replaces=True):
        image_processor.spool.put(image.key, image_processor.pixels(picture, image.geometry), replaces=True)


def _is_worth_keeping(image: PlacedImage) -> bool:
    """Tells whether its crops are no more than twice its size. A smaller picture costs next to nothing to decode."""
    return image.pixel_bytes <= 2 * 3 * image.info.width * image.info.height * max(image.info.frames, 1)


def preview_of(image: PlacedImage, image_processor: ImageProcessor) -> list[Image.Image]:
    """Returns a still image's crops for a person's eyes: from the spool, or else decoded at no more than their size."""
    if crops := image_processor.spool.get(image.key):
        return list(map(Image.fromarray, crops))
    if image.info.is_drawn:
        return image_processor.crop(picture_of(image, image_processor), image.geometry)
    seen_size = image_processor.seen_size(image.info.width, image.info.height, image.geometry)
    picture = open_preview(image.source, max(seen_size))
    return image_processor.crop(image.view.of(picture, seen_size) if image.view else picture, image.geometry)


def picture_of(image: PlacedImage, image_processor: ImageProcessor) -> Image.Image:
    """Decodes a still image. A PDF's page is drawn at just the size that its geometry needs."""
    seen_size = image_processor.seen_size(image.info.width, image.info.height, image.geometry)
    picture = open_image(image.source, seen_size)
    return image.view.of(picture, seen_size) if image.view else picture


def frames_of(video: PlacedImage, numbers: tuple[int, ...]) -> Iterator[Image.Image]:
    assert isinstance(video.source, Video)
    return open_frames(video.source, numbers)
