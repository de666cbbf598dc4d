"""Runs a network: batches go in, and hidden states, log-probabilities and samples come out."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, tee
from typing import Any, NamedTuple

import mlx.core as mx

from ..adapters.frozen_prefixes import FrozenPrefixes
from ..data.collate import Batch, Cut, Packing, pack, picture_prefix
from ..data.example import Example, PlacedImage, TokenSequence
from ..data.image_processor import ImageProcessor
from ..kernels import device
from ..memory.planning import MicroBatch
from ..models.feature_store import FeatureStore
from ..models.features import Features
from ..models.head import Distribution, Output, ScoreHead
from ..models.network import Network
from ..system.signals import stop_point
from .sampler import SampledToken, Sampler, SamplingParams, StoppingCriteria


class Completion(NamedTuple):
    """Holds the whole of one sampled answer."""

    prompt: int  # its index
    tokens: list[int]  # with the stop token, unless it is truncated
    log_probabilities: list[float]  # of each token
    is_truncated: bool

    @property
    def text_tokens(self) -> list[int]:
        return self.tokens if self.is_truncated else self.tokens[:-1]


@dataclass
class Engine:
    """Joins a network to its image processor and its caches. Everything that runs a network goes through one."""

    network: Network
    image_processor: ImageProcessor
    stopping: StoppingCriteria
    vision_settings: tuple[Any, ...] = ()  # all that image features depend on besides the weights and the image
    store: FeatureStore | None = None
    trains: bool = True
    prefix_allowance: int = 0  # the bytes of the store that frozen prefixes may take
    score_head: ScoreHead | None = None
    distribution: Distribution | None = None  # set for rollouts, whose logits have to be those that were sampled from
    frozen_seconds: float = field(default=0.0, init=False)  # spent so far on images and prefixes, outside any gradient
    _features: Features | None = field(default=None, init=False)
    _prefixes: FrozenPrefixes | None = field(default=None, init=False)

    def for_training(self, store: FeatureStore | None, prefix_allowance: int = 0) -> "Engine":
        """Returns an engine on the same network that caches what the frozen part of the vision side makes."""
        return replace(self, store=store, trains=True, prefix_allowance=prefix_allowance)

    def for_inference(self, store: FeatureStore | None = None) -> "Engine":
        """Returns one that caches what the whole vision side makes. It is valid for as long as no weight changes."""
        return replace(self, store=store, trains=False)

    def pack(self, examples: Iterable[Example], share_prefixes: bool = True, freeze_prefixes: bool = False) -> Packing:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return pack(sequences, self.image_processor, share_prefixes, freeze_prefixes=freeze_prefixes)

    def batch(self, packing: Packing) -> Batch:
        """Adds a packing's image features and frozen prefixes. They do not train, so call it outside the gradient."""
        started, features = time.monotonic(), self._current_features()
        batch = features.batch(packing)
        if packing.prefixes:
            self._prefixes = self._prefixes or FrozenPrefixes(
                self.network, self.image_processor, features, self.prefix_allowance
            )
            batch.kv_caches = [self._prefixes.of(prefix) for prefix in packing.prefixes]
        self.frozen_seconds += time.monotonic() - started
        return batch

    def batches(self, packings: Iterable[Packing]) -> Iterator[Batch]:
        """Yields each packing's batch, while threads decode the images of the next. A run can stop between two."""
        for packing, upcoming in pairwise(chain(packings, [None])):
            assert packing
            stop_point()
            for own in filter(None, (packing, upcoming)):
                uncached = (image for prefix in own.prefixes if not self._has(prefix) for image in prefix.images)
                self._current_features().decode_ahead(chain(own.images, uncached))
            yield self.batch(packing)

    def forward(self, batch: Batch) -> Output:
        """Runs the part of the network that can train. It can be differentiated."""
        features, head = self.network.image_features(batch), self.network.head
        hidden = self.network(batch, features=features)  # (output slots, width)
        return Output(batch, features, hidden, head, self.score_head, self.distribution)

    def infer(self, packings: Iterable[Packing]) -> Iterator[Output]:
        """Yields `forward` of each packing, with no gradient or dropout. Every loss and score is read through here."""
        for batch in self.batches(packings):
            with device.gradient_free():
                output = self.forward(batch)
            yield output

    def infer_each(self, micro_batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Output]]:
        """Yields each micro-batch with its `infer`."""
        current, ahead = tee(micro_batches)
        return zip(current, self.infer(micro_batch.packing for micro_batch in ahead))

    def log_probabilities(self, packings: Iterable[Packing]) -> Iterator[mx.array]:
        """Yields the log-probabilities of each sequence's targets, in order."""
        for output in self.infer(packings):
            values = output.by_sequence(-output.losses)
            mx.eval(values)
            yield from values

    def logits(self, example: Example) -> mx.array:
        """Returns the logits of an example's targets, as (targets, vocabulary), with no gradient."""
        (output,) = self.infer([self.pack([example], share_prefixes=False)])
        with device.gradient_free():
            return self.network.head(output.hidden)

    def sample(self, prompts: Iterable[TokenSequence], params: SamplingParams) -> Iterator[SampledToken]:
        """Yields the tokens of all the answers as they come. `prompts` may be lazy. Neighbours share their start."""
        features = self._current_features()
        return iter(Sampler(self.network, self.image_processor, features, self.stopping, prompts, params))

    def complete(
        self,
        prompts: Iterable[TokenSequence],
        params: SamplingParams,
        on_token: Callable[[bool], None] = lambda is_first: None,
    ) -> Iterator[Completion]:
        """Yields each whole answer as it ends, which need not be in the prompts' order."""
        tokens: defaultdict[int, list[int]] = defaultdict(list)
        log_probabilities: defaultdict[int, list[float]] = defaultdict(list)
        for prompt, token, finish_reason, log_probability in self.sample(prompts, params):
            stop_point()
            on_token(prompt not in tokens)
            tokens[prompt].append(token)
            log_probabilities[prompt].append(log_probability)
            if finish_reason:
                yield Completion(prompt, tokens.pop(prompt), log_probabilities.pop(prompt), finish_reason != "stop")

    def features_of(self, images: Sequence[PlacedImage]) -> list[mx.array]:
        """Returns each crop of these images as the frozen part of the vision side leaves it."""
        found = self._current_features().of(images)
        return [crop for image in images for crop in found[image.key]]

    def prefetch(self, examples: Iterable[Example]) -> None:
        """Has threads decode these examples' images ahead of the device. They replace those of the last call."""
        self.prefetch_images(image for example in examples for image in self._needed_images(example))

    def prefetch_images(self, images: Iterable[PlacedImage]) -> None:
        self._current_features().expect(images)

    def decode_ahead(self, images: Iterable[PlacedImage]) -> None:
        """Adds images to those that are prefetched. Once one thread has called it, any other may."""
        self._current_features().decode_ahead(images)

    def hold(self, images: Sequence[PlacedImage]) -> None:
        """Encodes these images and keeps them in memory, in place of the last, for work that comes back to them."""
        started = time.monotonic()
        self._current_features().hold(images)
        self.frozen_seconds += time.monotonic() - started

    def store_identities(self) -> tuple[str, str]:
        """Returns what the keys of its stored features are made from, and those of its prefixes if it has had any."""
        return self._current_features().identity, self._prefixes.identity if self._prefixes else ""

    def _has(self, prefix: TokenSequence) -> bool:
        return self._prefixes is not None and prefix in self._prefixes

    def _needed_images(self, example: Example) -> Sequence[PlacedImage]:
        prefix = picture_prefix(example.sequences[0], self.image_processor.closing_tokens) if self._prefixes else None
        return example.images[len(prefix.images) :] if prefix and self._has(prefix) else example.images

    @property
    def cut(self) -> Cut:
        return self.network.frozen_cut() if self.trains else "projector"

    def _current_features(self) -> Features:
        cut = self.cut
        if self._features is None or self._features.cut != cut:  # a user may have unfrozen more since the last batch
            self._features = Features(self.network, self.image_processor, cut, self.store, self.vision_settings)
        return self._features
