"""Run the three variants of a model over held-out examples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from ..adapters.tuning import Tuning, adapters
from ..data.collate import pack
from ..data.encode import Encoder
from ..data.example import Example, PlacedImage
from ..generation.sampler import answers
from ..kernels import device
from ..models.feature_store import FeatureStore
from ..models.features import Features
from ..models.head import target_losses
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import attach_weights, load_network
from ..system.console import progress
from .box_scores import score_prediction
from .metrics import Metric, check_names, total
from .scores import Evaluation, Prediction

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 4096


@dataclass(frozen=True)
class Scorer:
    pretrained: Pretrained
    network: Network
    tuning: Tuning | None
    encoder: Encoder
    store: FeatureStore | None
    bits: int | None  # that the base was quantized to as it loaded

    def evaluate(
        self, examples: Sequence[Example], max_rows: int | None, max_tokens: int | None, metrics: Mapping[str, Metric]
    ) -> Evaluation:
        """The loss covers every answer of a row. The last answer is also generated, given the true history."""
        check_names(metrics)
        if max_rows and max_rows < len(examples):
            examples = [examples[row] for row in sorted(np.random.default_rng(0).permutation(len(examples))[:max_rows])]
        # Room for a wordier answer, but not for a base model's essay.
        limit = max_tokens or 2 * max(item.targets for example in examples for item in example.sequences) + 16
        predictions = [_blank(example) for example in examples]
        own, swapped = [example.images for example in examples], _swapped(examples)
        with progress(total=len(examples) * (3 if swapped else 2), desc="Evaluating", unit="row", leave=False) as bar:

            def run(variant: str, network: Network, images: Sequence[Sequence[PlacedImage]]) -> dict[str, Any]:
                answered = self._answers(network, examples, images, limit)
                for prediction, example, shown, (answer, loss) in zip(predictions, examples, images, answered):
                    prediction.answers[variant] = answer
                    scores = score_prediction(prediction, variant, example, shown, self.encoder.imaging, metrics)
                    prediction.scores[variant] = {"loss": loss, **scores}
                    bar.update()
                return total([prediction.scores[variant] for prediction in predictions])

            training = self.network.training
            try:
                with self._untuned() as untuned:
                    base = run("base", untuned, own)
                del untuned  # it may be a second copy of the weights
                mx.clear_cache()
                tuned = run("tuned", self.network, own)
                misled = run("swapped", self.network, swapped) if swapped else None
            finally:
                self.network.train(training)
        return Evaluation(base, tuned, misled, predictions, self.encoder.imaging)

    def _answers(
        self, network: Network, examples: Sequence[Example], images: Sequence[Sequence[PlacedImage]], limit: int
    ) -> Iterator[tuple[str, tuple[float, int]]]:
        network.eval()
        renderer = self.encoder.renderer
        features = Features(self.pretrained, network, "projector", self.store)
        size = min(max(TOKENS_AT_ONCE // max(example.length for example in examples), 1), ROWS_AT_ONCE)
        for start in range(0, len(examples), size):
            group = [
                (e.conversation.turns, own)
                for e, own in zip(examples[start : start + size], images[start : start + size])
            ]
            features.decode_ahead(image for own in images[start : start + 2 * size] for image in own)
            rows = [[renderer.tokenize(item, own) for item in renderer.transcripts(turns)] for turns, own in group]
            batch = features.batch(pack([sequence for row in rows for sequence in row], renderer.imaging, True))
            with device.gradient_free():
                losses = np.array(target_losses(network.head, network(batch), batch))
            ends = np.cumsum([sum(sequence.targets for sequence in row) for row in rows])
            prompts = [self.encoder.prompt(turns[:-1], own, turns[-1].thinks) for turns, own in group]
            generated = answers(network, features, self.encoder, prompts, limit)
            for answer, own_losses in zip(generated, np.split(losses, ends[:-1])):
                yield _without_reasoning(answer), (float(own_losses.sum()), len(own_losses))

    @contextmanager
    def _untuned(self) -> Iterator[Network]:
        """The base model. It shares the tuned one's weights, unless more than the projector trained whole."""
        network, wrapped = self.network, adapters(self.network)
        whole = {path.split(".")[0] for path in self.tuning.whole} if self.tuning else set()
        if whole - {"projector"}:
            yield load_network(self.pretrained, self.bits, network.dtype)
            return
        projector = network.projector
        try:
            if wrapped:
                network.update_modules(tree_unflatten([(path, adapter.linear) for path, adapter in wrapped.items()]))
            if whole:
                network.projector = attach_weights(self.pretrained).projector
                network.projector.set_dtype(network.dtype)
            yield network
        finally:
            network.projector = projector
            if wrapped:
                network.update_modules(tree_unflatten(list(wrapped.items())))


def _blank(example: Example) -> Prediction:
    conversation = example.conversation
    question = next((turn.text for turn in reversed(conversation.turns) if turn.role == "user"), "")
    references = tuple(map(_without_reasoning, (conversation.turns[-1].text, *conversation.other_answers)))
    return Prediction(conversation.where, question, references, example.images, {}, {})


def _without_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


def _swapped(examples: Sequence[Example]) -> list[list[PlacedImage]] | None:
    """Each image gives way to the next in a shuffled ring, one from another row where there is one."""
    distinct = list({image.info.digest: image for example in examples for image in example.images}.values())
    if len(distinct) < 2:
        return None
    ring = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))]
    place = {image.info.digest: index for index, image in enumerate(ring)}

    def stand_in(image: PlacedImage, example: Example) -> PlacedImage:
        own = {other.info.digest for other in example.images}
        later = [ring[(place[image.info.digest] + step) % len(ring)] for step in range(1, len(own) + 1)]
        return next((other for other in later if other.info.digest not in own), later[0])

    return [[stand_in(image, example) for image in example.images] for example in examples]
