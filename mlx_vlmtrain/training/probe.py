"""Fits a linear probe on a run's training rows: to write into the projector first, and to report beside the result."""

from collections import Counter
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..adapters.probe_merging import merged_tensors
from ..adapters.tuning import set_tensors
from ..data.example import Example, PlacedImage
from ..evaluation.linear_probe import (
    RIDGE,
    FeaturesOf,
    LinearProbe,
    label_of,
    projected,
    rows_to_fit,
    sample_features,
    second_moment,
)
from ..inference.engine import Engine
from ..loader import LoadedModel
from ..models.family import Family
from ..models.feature_store import FeatureStore
from ..models.features import Features
from ..models.network import Network, trains
from ..models.probe import WrittenProbe
from ..models.tensors import Tensors
from ..system.signals import stoppable
from .distributed import ProcessGroup

SCALE = 1.0  # the norm of what is added to a feature, over the feature's own


def fit_baseline(model: LoadedModel, examples: Sequence[Example], store: FeatureStore | None) -> LinearProbe:
    """Fits the probe that a tuned model is compared with, on the base model's features."""
    rows = rows_to_fit(examples)
    with model.untuned(vision_only=True) as engine:
        samples = sample_features(engine.for_inference(store), rows, range(len(rows)))
    return LinearProbe.fit(samples, list(map(label_of, rows)), Counter(map(label_of, examples)))


def features_on_all_ranks(
    engine: Engine, examples: Sequence[Example], group: ProcessGroup, features_of: FeaturesOf = projected
) -> np.ndarray:
    """Has each rank take `sample_features` of its share of the rows, and returns those of all."""
    with stoppable():
        own = sample_features(engine, examples, group.share_of(examples), features_of)
    group.stop_if_requested()
    return np.array(group.sum_tensors({"samples": mx.array(own)})["samples"])


class ProbeWriter:
    """Writes a probe into a network before its first update, and keeps it in the run's checkpoints."""

    def __init__(self, engine: Engine, family: Family, examples: Sequence[Example], group: ProcessGroup) -> None:
        self._engine, self._family, self._examples, self._group = engine, family, examples, group
        # A projector that trains takes the probe into its weights, which the learner then stores.
        self._is_merged = trains(engine.network.projector)
        width, classes = engine.network.decoder.embed_tokens.inputs, len(set(map(label_of, examples)))
        self._probe = WrittenProbe(mx.zeros((width, classes)), mx.zeros((classes, width)))

    def write(self) -> None:
        network, rows, group = self._engine.network, rows_to_fit(self._examples), self._group
        features_of = _Inside(self._engine) if network.is_probed_inside else projected
        samples = features_on_all_ranks(self._engine, rows, group, features_of)
        labels = list(map(label_of, rows))
        probe = LinearProbe.fit(samples, labels, Counter(map(label_of, self._examples)))
        probe = one_hot(probe, samples[:, 0], labels)
        self._probe = as_written(probe, samples, name_directions(network, rows, probe.classes))
        self._probe = WrittenProbe(**group.leaders_tensors(self._probe._asdict()))
        if self._is_merged:
            set_tensors(network, merged_tensors(network, self._family, self._probe))
        else:
            network.set_probe(self._probe)

    def state(self) -> Tensors:
        return {} if self._is_merged else {f"probe.{name}": x for name, x in self._probe._asdict().items()}

    def restore(self, tensors: Tensors) -> None:
        if not self._is_merged:
            self._probe = WrittenProbe(tensors["probe.read"], tensors["probe.write"])
            self._engine.network.set_probe(self._probe)


def name_directions(network: Network, examples: Sequence[Example], classes: Sequence[str]) -> np.ndarray:
    """Returns (classes, width): unit directions, equally far apart, that are nearest to the names' embeddings."""
    answers = {label_of(example): example.sequences[-1] for example in examples}
    targets = [answers[name].ids[answers[name].is_target].tolist() for name in classes]
    common = set.intersection(*map(set, targets))  # such as the end of the turn
    embeddings = []
    for tokens in targets:
        own = [token for token in tokens if token not in common] or tokens
        # Earlier tokens count for more, which also tells "12" from "21".
        embeddings.append(np.average(network.embed(mx.array(own)).astype(mx.float32), 0, np.arange(len(own), 0, -1)))
    centred = embeddings - np.mean(embeddings, axis=0)
    # Names such as "4" and "5" have much the same embedding. Equal singular values part them as far as any others.
    left, _, right = np.linalg.svd(centred, full_matrices=False)
    rank = len(classes) - 1
    directions = left[:, :rank] @ right[:rank]
    return directions / np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-12)


def one_hot(probe: LinearProbe, means: np.ndarray, labels: Sequence[str]) -> LinearProbe:
    """Mixes a probe's scores so that each class's typical picture scores for that class alone.

    Two classes that look alike get nearly equal scores. That is enough to take the highest, but not for a decoder.
    """
    scores, names = means @ probe.weight + probe.bias, np.array(labels)
    typical = np.array([scores[names == name].mean(axis=0) for name in probe.classes])  # (classes, classes)
    centre, identity = typical.mean(axis=0), np.eye(len(typical))
    centring = identity - 1 / len(typical)
    typical = (typical - centre) @ centring
    mixing = centring @ np.linalg.inv(typical + RIDGE * (typical.diagonal().mean() or 1.0) * identity)
    return LinearProbe(probe.classes, probe.weight @ mixing, (probe.bias - centre) @ mixing)


def as_written(probe: LinearProbe, samples: np.ndarray, directions: np.ndarray) -> WrittenProbe:
    """Turns a probe into a map of each token's feature, whose mean over a picture gives the probe's own scores."""
    tokens = samples[:, 1:].reshape(-1, samples.shape[-1])
    # A projector may have no bias. In its place stands the direction along which every feature is most nearly 1.
    moment, mean = second_moment(tokens), samples[:, 0].mean(axis=0)
    constant = np.linalg.solve(moment + 1e-3 * moment.diagonal().mean() * np.eye(len(mean)), mean)
    read = probe.weight + np.outer(constant / (constant @ mean), probe.bias)
    read -= read.mean(axis=1, keepdims=True)  # what all classes have alike says nothing
    own, added = (np.linalg.norm(x, axis=1).mean() for x in (tokens, tokens @ read @ directions))
    return WrittenProbe(mx.array(read * SCALE * own / (added or 1), mx.float32), mx.array(directions, mx.float32))


class _Inside:
    """Gives the features at the place where a projector that applies the probe itself will apply it."""

    def __init__(self, engine: Engine) -> None:
        self._towers = Features(engine.network, engine.image_processor, "tower", engine.store, engine.vision_settings)

    def __call__(self, engine: Engine, images: Sequence[PlacedImage]) -> mx.array:
        seen: list[mx.array] = []

        def record(features: mx.array) -> mx.array:
            seen.append(features.squeeze(0))
            return features

        for crops in self._towers.of(images).values():
            for crop in crops:
                engine.network.projector(crop[None], record)
        return mx.concatenate(seen)
