"""This module makes a layer's weight as an export holds it. Exporting and quantization-aware training both call it."""

import mlx.core as mx
import mlx.nn as nn

from ..kernels.quantized import Quantization, Weight, cast, quantized
from ..models.layers.basic import Linear
from ..models.network import Network
from ..models.pretrained.weights import is_quantized_with_decoder, linears
from .lora import LoRALinear

Layer = Linear | LoRALinear


def linear_of(layer: Layer) -> Linear:
    return layer["linear"] if isinstance(layer, LoRALinear) else layer


def layers(network: nn.Module) -> dict[str, Layer]:
    """Returns each linear layer and embedding, or the adapter that wraps it, by its path in the base model."""
    wrappers = {id(own.linear): (path, own) for path, own in network.named_modules() if isinstance(own, LoRALinear)}
    return dict(wrappers.get(id(linear), (path, linear)) for path, linear in linears(network).items())


def quantized_layers(network: Network, quantization: Quantization) -> dict[str, Layer]:
    """Returns the layers that an export for MLX quantizes."""
    return {
        path: layer
        for path, layer in layers(network).items()
        if is_quantized_with_decoder(path, linear_of(layer), quantization)
    }


def is_left_packed(layer: Layer, quantization: Quantization | None) -> bool:
    """Tells whether a layer has this quantization already. Rounding it a second time could only lose more."""
    return quantization is not None and isinstance(layer, Linear) and layer.quantization == quantization


def exported_weight(layer: Layer, dtype: mx.Dtype, quantization: Quantization | None) -> Weight:
    """Merges any adapter in float32, rounds to `dtype`, and quantizes that. The result has no gradient."""
    if is_left_packed(layer, quantization):
        return cast(layer.stored(), dtype)
    fused = layer.fused_weight() if isinstance(layer, LoRALinear) else layer.dense()
    rounded = mx.stop_gradient(fused).astype(dtype)
    return quantized(rounded, quantization) if quantization else rounded
