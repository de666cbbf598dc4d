"""A vision-language model: tower, projector, decoder and head. The way from a batch to hidden states."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from ..data.collate import Batch, Cut
from .layers.basic import Linear
from .layers.decoder import Decoder
from .layers.stream import Stream
from .layers.vision import Tower

PATCHES_PER_CALL = 4096  # attention's scratch space grows with the number of crops that are stacked


class Network(nn.Module):
    """The projector maps the tower's output to (crops, tokens, n x decoder width).

    The first width replaces the placeholders' embeddings. Any further ones are added to the same slots after the
    decoder's first layers.
    """

    def __init__(self, tower: Tower, projector: nn.Module, decoder: Decoder, logit_cap: float | None = None) -> None:
        super().__init__()
        self.tower, self.projector, self.decoder = tower, projector, decoder
        self.lm_head = Linear(decoder.embed_tokens.inputs, decoder.embed_tokens.outputs)
        self.logit_cap = logit_cap
        self.dtype = mx.float32
        self.recompute = False

    @property
    def head(self) -> nn.Module:
        """From hidden states to logits."""
        linear = self.get("lm_head", self.decoder.embed_tokens)
        return _CappedHead(linear, self.logit_cap) if self.logit_cap else linear

    def tie_head(self) -> None:
        del self["lm_head"]

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        self.recompute = self.tower.recompute = enabled

    def frozen_cut(self) -> Cut:
        """The last point of the vision side that training cannot change."""
        if trains(self.tower):
            return "pixels"
        return "tower" if trains(self.projector) else "projector"

    def lowest_trained_layer(self) -> int:
        """The backward pass ends at this layer of the decoder."""
        layers = self.decoder.layers
        before = (part for name, part in self.decoder.items() if isinstance(part, nn.Module) and name != "norm")
        if self.frozen_cut() != "projector" or any(map(trains, before)):
            return 0
        return next((index for index, layer in enumerate(layers) if trains(layer)), len(layers) - 1)

    def encode(self, crops: Sequence[mx.array], start: Cut, end: Cut) -> list[mx.array]:
        """Carries each crop from one point of the vision side to a later one."""
        crops = list(crops)
        if start == "pixels" and end != "pixels":
            crops = _stacked(self.tower, crops, lambda shape: shape[0] * shape[1] // self.tower.patch_size**2)
        if end == "projector" and start != "projector":
            crops = _stacked(self.projector, crops, lambda shape: shape[0])
        return crops

    def image_features(self, batch: Batch) -> mx.array:
        if batch.image_features is not None:
            return batch.image_features
        crops = self.encode(batch.unfinished_crops, batch.cut, "projector")
        return mx.concatenate(crops) if crops else mx.zeros((0, 0))

    def __call__(self, batch: Batch, stream: Stream | None = None, features: mx.array | None = None) -> mx.array:
        """The hidden states of the batch's output slots."""
        packing = batch.packing
        x = self.embed(batch.tokens)  # (slots, width)
        additions = []
        if packing.images:
            features = self.image_features(batch) if features is None else features  # (image slots, n x width)
            first, *deeper = mx.split(features, features.shape[-1] // x.shape[-1], axis=-1)
            x[batch.image_rows] = first  # the whole merge
            additions = [(batch.image_rows, values) for values in deeper]
        if stream is None:
            kv_caches = [None if index is None else batch.kv_caches[index] for index in packing.segment_prefixes]
            stream = Stream(packing.offsets, packing.parents, packing.output_slots, kv_caches, packing.image_slots)
        recompute = self.recompute and self.training
        return self.decoder(
            x, batch.tokens, packing.positions, stream, additions, recompute, self.lowest_trained_layer()
        )

    def embed(self, tokens: mx.array) -> mx.array:
        return self.decoder.embed(tokens, self.dtype)


class _CappedHead(nn.Module):
    def __init__(self, linear: nn.Module, cap: float) -> None:
        super().__init__()
        self.linear, self.cap = linear, cap

    def __call__(self, x: mx.array) -> mx.array:
        return mx.tanh(self.linear(x) / self.cap) * self.cap


def trains(module: nn.Module) -> bool:
    return bool(nn.utils.tree_flatten(module.trainable_parameters()))


def _stacked(module: nn.Module, crops: list[mx.array], patches: Callable[[tuple[int, ...]], int]) -> list[mx.array]:
    """Applies the module to each crop, with crops of one shape in one call."""
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for index, crop in enumerate(crops):
        by_shape.setdefault(crop.shape, []).append(index)
    results: dict[int, mx.array] = {}
    for shape, indices in by_shape.items():
        size = max(PATCHES_PER_CALL // patches(shape), 1)
        for start in range(0, len(indices), size):
            group = indices[start : start + size]
            outputs = module(mx.stack([crops[index] for index in group]))
            for index, output in zip(group, mx.split(outputs, len(group))):
                results[index] = output.squeeze(0)
    return [results[index] for index in range(len(crops))]
