"""A row as tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from ..media.documents import Pages
from ..media.images import ImageInfo, ImageSource
from .conversation import Conversation, Resize
from .image_processor import Crop, Geometry
from .video_processor import VideoGeometry


class PlacedImage(NamedTuple):
    source: ImageSource
    info: ImageInfo
    geometry: Geometry
    size: Resize | None = None  # that its row asks for

    @property
    def key(self) -> tuple[str, Geometry]:
        """Equal for images that give the same features."""
        return self.info.digest, self.geometry

    @property
    def is_video(self) -> bool:
        return isinstance(self.geometry, VideoGeometry)

    @property
    def is_page(self) -> bool:
        return self.info.is_drawn or isinstance(self.source, Pages)


class Expanded(NamedTuple):
    tokens: np.ndarray
    is_target: np.ndarray
    image_index: np.ndarray  # which of the sequence's images a token stands for; -1 for text


@dataclass(frozen=True, slots=True, eq=False)
class TokenSequence:
    """Held short, with one token for each run of image tokens, so that a large dataset stays small in memory."""

    ids: np.ndarray
    is_target: np.ndarray
    image_token_id: int
    images: tuple[PlacedImage, ...]
    length: int  # when expanded
    targets: int

    @property
    def crops(self) -> list[Crop]:
        return [crop for image in self.images for crop in image.geometry.crops]

    @property
    def runs(self) -> list[int]:
        return [run for image in self.images for run in image.geometry.runs]

    @property
    def written_ids(self) -> np.ndarray:
        """`ids`, in which every placeholder is an image's, with those of videos as the model has them."""
        if not any(image.is_video for image in self.images):
            return self.ids
        ids, geometries = self.ids.copy(), [image.geometry for image in self.images]
        own = [
            item.video_processor.token_id if isinstance(item, VideoGeometry) else self.image_token_id
            for item in geometries
        ]
        ids[ids == self.image_token_id] = np.repeat(own, [len(item.runs) for item in geometries])
        return ids

    @property
    def key(self) -> Hashable:
        """Equal for sequences of the same tokens and pictures."""
        return self.ids.tobytes(), *(image.key for image in self.images)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(self.key).encode())

    @property
    def prompt_length(self) -> int:
        """The tokens before the first target, if no image comes after that."""
        return self.length - (len(self.ids) - int(self.is_target.argmax()))

    def continued(self, tokens: Sequence[int]) -> "TokenSequence":
        """This sequence and then those tokens, which are its only targets."""
        ids = np.concatenate([self.ids, np.array(tokens, np.int32)])
        is_target = np.arange(len(ids)) >= len(self.ids)
        return replace(self, ids=ids, is_target=is_target, length=self.length + len(tokens), targets=len(tokens))

    def imagined_answers(self, count: int, tokens: int) -> "tuple[TokenSequence, ...]":
        """So many continuations of that length, all different. They are only to be measured."""
        return tuple(self.continued([self.image_token_id + 1 + number] * tokens) for number in range(count))

    def for_scoring(self) -> "TokenSequence":
        """With one more token as its only target, so that its one output has seen all of it, to the end of the turn."""
        return self.continued(self.ids[-1:].tolist())

    def expand(self) -> Expanded:
        """Each placeholder becomes its run of tokens, and the target mask grows with it."""
        is_run = self.ids == self.image_token_id
        repeats = np.ones(len(self.ids), int)
        repeats[is_run] = self.runs
        image_index = np.full(len(self.ids), -1)
        image_index[is_run] = [index for index, image in enumerate(self.images) for _ in image.geometry.runs]
        return Expanded(*(np.repeat(column, repeats) for column in (self.written_ids, self.is_target, image_index)))


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """Usually one sequence. A template that rewrites earlier turns gives one for each version of the history.

    A preference pair has two: the chosen, then the rejected.
    """

    conversation: Conversation
    sequences: tuple[TokenSequence, ...]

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


def examples_digest(examples: Sequence[Example]) -> str:
    """Of what the model would see, so that moving or re-saving the data changes nothing."""
    digest = xxhash.xxh3_64()
    for example in examples:
        for sequence in example.sequences:
            digest.update(sequence.ids.tobytes() + sequence.is_target.tobytes())
        digest.update("".join(f"{image.info.digest}{image.geometry.tokens}" for image in example.images).encode())
    return f"{len(examples)} rows, {digest.hexdigest()}"
