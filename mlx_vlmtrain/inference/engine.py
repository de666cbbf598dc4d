"""Examples in; hidden states, log-probabilities and samples out. Everything that runs a network goes through here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import mlx.core as mx

from ..adapters.frozen_prefixes import FrozenPrefixes
from ..data.collate import Batch, Packing, pack
from ..data.example import Example, PlacedImage, TokenSequence
from ..data.image_processor import ImageProcessor
from ..data.prefixes import picture_prefix
from ..kernels import device
from ..models.feature_store import FeatureStore
from ..models.features import Features
from ..models.head import Distribution, ScoreHead, target_losses
from ..models.network import Network
from .sampler import Drawn, Ending, Sampler, Sampling, whole_answers


class Output(NamedTuple):
    features: mx.array  # (features, width) as they enter the decoder
    hidden: mx.array  # (output slots, width) after the decoder's final norm
    losses: mx.array  # (targets,) the negative log-likelihood of each label
    scores: mx.array | None  # (targets,) of the state before each label, if there is a score head


@dataclass
class Engine:
    network: Network
    image_processor: ImageProcessor
    ending: Ending
    vision_settings: tuple[Any, ...] = ()  # all that image features depend on besides the weights and the image
    store: FeatureStore | None = None
    trains: bool = True
    prefix_allowance: int = 0  # the bytes of the store that frozen prefixes may take
    score_head: ScoreHead | None = None
    distribution: Distribution | None = None  # that losses are under, if not the model's own
    _features: Features | None = field(default=None, init=False)
    _prefixes: FrozenPrefixes | None = field(default=None, init=False)

    def for_training(self, store: FeatureStore | None, prefix_allowance: int = 0) -> "Engine":
        """On the same network. It keeps what the frozen part of the vision side makes of each image."""
        return replace(self, store=store, trains=True, prefix_allowance=prefix_allowance)

    def for_inference(self, store: FeatureStore | None = None) -> "Engine":
        """On the same network, for as long as no weight changes. It keeps what the whole vision side makes."""
        return replace(self, store=store, trains=False)

    def pack(self, examples: Iterable[Example], share_prefixes: bool = True, freeze_prefixes: bool = False) -> Packing:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return pack(sequences, self.image_processor, share_prefixes, freeze_prefixes=freeze_prefixes)

    def batch(self, packing: Packing) -> Batch:
        """Adds the images. Call this outside the gradient: it runs the frozen part of the vision side, and prefixes."""
        features = self._current_features()
        batch = features.batch(packing)
        if packing.prefixes:
            self._prefixes = self._prefixes or FrozenPrefixes(
                self.network, self.image_processor, features, self.prefix_allowance
            )
            batch.kv_caches = [self._prefixes.of(prefix) for prefix in packing.prefixes]
        return batch

    def prefetch(self, examples: Iterable[Example]) -> None:
        """Starts to decode the images of examples that will be needed soon."""
        self._current_features().decode_ahead(image for example in examples for image in self._needed_images(example))

    def hold(self, images: Sequence[PlacedImage]) -> None:
        """Encodes these, and keeps them in memory in place of the last, for work that comes back to them."""
        self._current_features().hold(images)

    def forward(self, batch: Batch) -> Output:
        """Differentiable."""
        features = self.network.image_features(batch)
        hidden = self.network(batch, features=features)
        predicting = hidden[mx.array(batch.packing.target_outputs)]  # (targets, width)
        losses = target_losses(self.network.head, predicting, batch.labels, self.distribution)
        return Output(features, hidden, losses, self.score_head(predicting) if self.score_head else None)

    def read(self, packing: Packing) -> Output:
        """`forward`, with no gradient or dropout. Only what is then evaluated is computed."""
        batch = self.batch(packing)
        self.network.eval()
        with device.gradient_free():
            return self.forward(batch)

    def log_probabilities(self, examples: Sequence[Example], freeze_prefixes: bool = False) -> list[list[mx.array]]:
        """Of each target token, for each sequence of each example. There is no gradient."""
        packing = self.pack(examples, freeze_prefixes=freeze_prefixes)
        values = -self.read(packing).losses
        mx.eval(values)
        by_sequence = (values[start:end] for start, end in pairwise(packing.target_offsets))
        return [list(islice(by_sequence, len(example.sequences))) for example in examples]

    def logits(self, example: Example) -> mx.array:
        """(targets, vocabulary). There is no gradient."""
        batch = self.batch(self.pack([example], share_prefixes=False))
        self.network.eval()
        with device.gradient_free():
            return self.network.head(self.network(batch))

    def sample(self, prompts: Iterable[TokenSequence], sampling: Sampling) -> Iterator[Drawn]:
        """The tokens of all the answers, as they come. `prompts` may be lazy. Neighbours share their start."""
        self.network.eval()
        return iter(
            Sampler(self.network, self.image_processor, self._current_features(), self.ending, prompts, sampling)
        )

    def complete(self, prompts: Iterable[TokenSequence], sampling: Sampling) -> list[list[int]]:
        """The tokens of each prompt's answer."""
        return [tokens for _, tokens in sorted(whole_answers(self.sample(prompts, sampling)))]

    def _needed_images(self, example: Example) -> Sequence[PlacedImage]:
        if self._prefixes:
            prefix = picture_prefix(example.sequences[0], self.image_processor.closing_tokens)
            if prefix and prefix in self._prefixes:
                return example.images[len(prefix.images) :]
        return example.images

    def _current_features(self) -> Features:
        cut = self.network.frozen_cut() if self.trains else "projector"
        if self._features is None or self._features.cut != cut:  # a user may have unfrozen more since the last batch
            self._features = Features(self.network, self.image_processor, cut, self.store, self.vision_settings)
        return self._features
