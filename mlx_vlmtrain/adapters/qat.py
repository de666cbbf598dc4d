"""This module does quantization-aware training (QAT): each layer computes with its weight as the export will hold it.

Rounding has no useful gradient, so the backward pass takes it for the identity. That is the straight-through estimator
(Bengio et al., 2013, arXiv:1308.3432). Written as `w + stop_gradient(round(w) - w)`, it would make a gradient of the
size of each weight. Here the input's gradient goes back through the quantized weight, and an adapter's gradient goes
through its two factors as in plain LoRA. The two are the same numbers, and no such matrix is formed.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ..errors import InputError
from ..kernels import device
from ..kernels.quantized import Quantization, Weight, arrays_of, cast, unpacked
from ..models.family import Family
from ..models.layers.basic import CenteredNorm, Embedding
from ..models.network import Network, trains
from ..models.pretrained.weights import GROUP_SIZE, linears
from .fusing import Layer, exported_weight, is_left_packed, layers, linear_of, quantized_layers
from .lora import LoRALinear


@dataclass(frozen=True)
class QatRecipe:
    """Describes the export that a tuning is trained for."""

    bits: int
    group_size: int = GROUP_SIZE
    mode: str = "affine"
    dtype: str | None = None  # of the export's floats and scales. It is None until the base's weights are read
    base_bits: int | None = None  # of a quantized base, onto whose rounded weights the adapter is merged

    @property
    def quantization(self) -> Quantization:
        return Quantization(self.group_size, self.bits, self.mode)


class FakeQuantizer:
    """Runs one layer with its exported weight, which it keeps until a tensor of the layer is replaced.

    A linear layer shares it with its adapter. Called without that adapter, the layer is the quantized base.
    """

    def __init__(self, layer: Layer, recipe: QatRecipe, is_quantized: bool, compute_dtype: mx.Dtype) -> None:
        """A layer that the export does not quantize is only rounded to the export's dtype."""
        self.recipe, self.quantization = recipe, recipe.quantization if is_quantized else None
        self.dtype = getattr(mx, str(recipe.dtype))
        self._compute_dtype, self._is_adapted = compute_dtype, isinstance(layer, LoRALinear)
        self._weight: Weight | None = None
        self._sources: list[weakref.ref[mx.array]] = []
        self._scale: float | None = None
        self.is_held = False

    def __call__(self, layer: Layer, x: mx.array, *experts: mx.array) -> mx.array:
        linear = linear_of(layer)
        y = linear.times(x, self._weight_of(layer), *experts)
        y = _straight_through(y, layer, lambda: layer.product(mx.stop_gradient(x), *experts))
        return y + linear["bias"].astype(x.dtype) if "bias" in linear else y

    def lookup(self, table: Embedding, indices: mx.array) -> mx.array:
        return _straight_through(unpacked(self._weight_of(table), indices), table, lambda: table.weight[indices])

    def exported(self, layer: Layer) -> Weight:
        """Returns the weight as the export gives it once it is loaded again, unevaluated."""
        return cast(exported_weight(layer, self.dtype, self.quantization), self._compute_dtype)

    def kept_bytes(self, layer: Layer) -> int:
        """Returns the size of the kept weight, without the arrays that it shares with the layer."""
        own = arrays_of(self.exported(layer))
        if is_left_packed(layer, self.quantization):
            own = own[1:] if layer.scales.dtype != self.dtype else []
        return sum(array.nbytes for array in own)

    def refresh(self, layer: Layer) -> None:
        """Makes the kept weight if it is stale. It waits for that, so that one float32 merge exists at a time."""
        if not self._is_current(layer):
            self._weight = None
            self._weight = weight = self.exported(layer)
            mx.eval(arrays_of(weight))
            self.note_sources(layer)

    def note_sources(self, layer: Layer) -> None:
        """Declares that the kept weight is that of the layer's present tensors."""
        # These are weak, or a full tuning's old weights would outlive each update.
        self._sources, self._scale = list(map(weakref.ref, _sources_of(layer))), getattr(layer, "scale", None)

    def mark_stale(self) -> None:
        self._sources = []

    def _is_current(self, layer: Layer) -> bool:
        is_same = bool(self._sources) and all(
            noted() is source for noted, source in zip(self._sources, _sources_of(layer))
        )
        return self._weight is not None and is_same and self._scale == getattr(layer, "scale", None)

    def _weight_of(self, layer: Layer) -> Weight:
        if self._is_adapted != isinstance(layer, LoRALinear):
            return self.exported(layer)  # --fast stores what it computes with this, so it is not worth the memory
        if not (self.is_held or self._is_current(layer)):
            if not device.is_gradient_free():
                return self.exported(layer)  # the tensors may be traced, and then cannot be evaluated or kept
            self.refresh(layer)
        assert self._weight is not None
        return self._weight


def _sources_of(layer: Layer) -> list[mx.array]:
    return [linear_of(layer)["weight"], *(layer[name] for name in ("lora_a", "lora_b", "m") if name in layer)]


def _straight_through(y: mx.array, layer: Layer, unrounded: Callable[[], mx.array]) -> mx.array:
    """Returns `y`, and gives the layer's trained tensors the gradient that they have in `unrounded()`.

    MLX is lazy, so of `unrounded()` it computes only what that gradient needs.
    """
    trained = {} if device.is_gradient_free() else dict(tree_flatten(layer.trainable_parameters()))
    if not trained:
        return y

    def of_tensors(*tensors: mx.array) -> mx.array:
        present = layer.trainable_parameters()
        layer.update(tree_unflatten(list(zip(trained, tensors))))
        result = unrounded()
        layer.update(present)
        return result

    def backward(arrays: list[mx.array], cotangent: mx.array, _: Any) -> list[mx.array]:
        _, gradients = mx.vjp(lambda *own: of_tensors(*own).astype(cotangent.dtype), arrays[1:], [cotangent])
        return [cotangent, *gradients]

    identity: Any = mx.custom_function(lambda arrays: arrays[0])
    identity.vjp(backward)
    return identity([y, *trained.values()])


def apply_qat(network: Network, family: Family, recipe: QatRecipe) -> None:
    """Gives a fake quantizer to each layer whose weight the export changes. The network's tensors stay as they are."""
    assert recipe.dtype
    quantized = quantized_layers(network, recipe.quantization)
    if not quantized:
        raise InputError(
            f"--qat has nothing to quantize, since no layer of this decoder has a width that is a multiple of "
            f"{recipe.group_size}. Drop it."
        )
    for path, layer in layers(network).items():
        quantizer = FakeQuantizer(layer, recipe, path in quantized, network.dtype)
        is_unpacked = linear_of(layer).quantization and path.startswith("decoder.")  # such as a conversion's router
        if path in quantized or ((trains(layer) or is_unpacked) and quantizer.dtype != mx.float32):
            linear_of(layer).fake_quantizer = quantizer
    for path, module in network.named_modules():
        if isinstance(module, CenteredNorm) and family.mlx_offset(f"{path}.weight"):
            module.rounded_to = getattr(mx, recipe.dtype)


def rounded_norms(network: Network) -> dict[str, CenteredNorm]:
    """Returns the norms that the export rounds although they are frozen, since it stores their weights plus one."""
    norms = {path: module for path, module in network.named_modules() if isinstance(module, CenteredNorm)}
    return {path: norm for path, norm in norms.items() if norm.rounded_to is not None}


def fake_quantized(module: nn.Module) -> list[Layer]:
    """Returns the layers that have a fake quantizer."""
    return [layer for layer in layers(module).values() if linear_of(layer).fake_quantizer]


def quantizer_of(layer: Layer) -> FakeQuantizer:
    return linear_of(layer).fake_quantizer


def recipe_of(module: nn.Module) -> QatRecipe | None:
    """Returns the recipe that any layer computes with. A key of cached results needs it beside the tensors."""
    return next((own.fake_quantizer.recipe for own in linears(module).values() if own.fake_quantizer), None)


@contextmanager
def holding_weights(held: Sequence[Layer]) -> Iterator[None]:
    """Quantizes these layers now, for a block that replaces their tensors only with traced ones of the same values."""
    for layer in held:
        quantizer_of(layer).refresh(layer)
    try:
        for layer in held:
            quantizer_of(layer).is_held = True
        yield
    finally:
        for layer in held:
            quantizer_of(layer).is_held = False
            quantizer_of(layer).note_sources(layer)


@contextmanager
def without_qat(network: Network) -> Iterator[None]:
    """Takes the fake quantizers off, so that the block computes with the weights as they were loaded."""
    settings: list[tuple[nn.Module, str, Any]] = [
        *((linear_of(layer), "fake_quantizer", quantizer_of(layer)) for layer in fake_quantized(network)),
        *((norm, "rounded_to", norm.rounded_to) for norm in rounded_norms(network).values()),
    ]
    try:
        for module, name, _ in settings:
            setattr(module, name, None)
        yield
    finally:
        for module, name, value in settings:
            setattr(module, name, value)
