"""Predict the memory of scoring and generating. With no gradient, a layer's arrays go as the next layer's come."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...data.example import TokenSequence
from ...generation.cache import capacity_for
from ...kernels import device
from ...kernels.cross_entropy import CHUNK_TOKENS, LOGIT_COPIES
from ...models.layers.decoder import DecoderLayer
from ...models.network import Network
from ...models.pretrained.weights import linears
from .footprint import Footprint


class InferenceFootprint(Footprint):
    """All are bytes above the weights. Nothing is taken off for the prefixes that sequences share."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._mixers = [layer.mixer for layer in network.decoder.layers]
        self._kinds = list({type(layer.mixer): layer for layer in network.decoder.layers}.values())
        self._logits = network.decoder.embed_tokens.outputs * 4  # of one token, in float32

    def losses(self, sequences: Sequence[TokenSequence]) -> int:
        """For the losses of these sequences, in one pass."""
        targets = sum(sequence.targets for sequence in sequences)
        head = min(targets, CHUNK_TOKENS) * self._logits * LOGIT_COPIES + 3 * targets * self._width * self.value_bytes
        return self._pass([sequence.length for sequence in sequences], self.encoding(sequences), head)

    def answering(self, longest: int, encoding: float, at_once: int, lanes: int, tokens: int) -> int:
        """Beside the `cache`, for a pass of `at_once` prompts of the `longest` length, or for a step."""
        # One layer of the cache exists twice as it grows, and a pass lays out what it writes before it does.
        layer = lanes * max(self._pasts(capacity_for(tokens)))
        head = lanes * self._logits * 3
        return self._pass([longest] * at_once, encoding, head) + int(3 * layer * device.memory_margin())

    def cache(self, longest: int, lanes: int, tokens: int) -> int:
        """For answers that reach `tokens` with their prompts, and for the openings that a pass reads and writes."""
        return lanes * sum(self._pasts(capacity_for(tokens))) + 2 * sum(self._pasts(longest))

    def encoding(self, sequences: Iterable[TokenSequence]) -> float:
        """For the most costly of their images."""
        geometries = {image.geometry for sequence in sequences for image in sequence.images}
        tower = max((self._encoding(geometry.crops) for geometry in geometries), default=0)
        return 1.3 * tower  # here it is often the peak, so its estimate needs room for error

    def _pasts(self, tokens: int) -> list[int]:
        return [mixer.past_bytes(tokens, self.value_bytes) for mixer in self._mixers]

    def _pass(self, lengths: list[int], encoding: float, head: float) -> int:
        features = 2 * sum(lengths) * self._feature_width * self.value_bytes  # apart, and laid end to end
        layer = max(self._layer_values(layer, np.array(lengths)) for layer in self._kinds) * self.value_bytes
        casts = self.trained / 2 if self.value_bytes < 4 else 0  # the 16-bit copies that the products read
        peak = features + casts + self._unpacking + max(encoding, layer, head)
        return int(peak * device.memory_margin())

    def _layer_values(self, layer: DecoderLayer, lengths: np.ndarray) -> float:
        hidden = max(linear.outputs for linear in linears(layer.mlp).values())
        projected = sum(linear.outputs for linear in linears(layer.mixer).values())
        slots = int(lengths.sum())
        mixing = 3 * slots * projected + layer.mixer.mixing_values(lengths, lengths, 1)[1]
        return 4 * slots * self._width + max(5 * slots * hidden, mixing)
