"""This module holds linear layers, norms, activations and MLPs.

Each casts its parameters to its input's dtype, so a trained tensor can be kept in float32 in a 16-bit model. Parameters
start as unevaluated zeros, so building a network costs no memory.
"""

import math
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...errors import InputError
from ...kernels import device
from ...kernels.activations import Activation, gated, sigmoid
from ...kernels.quantized import Packed, Quantization, Weight, quantized, quantized_product, unpacked


class Parts(nn.Module):
    """Groups arrays and modules under one name, as a plain dict would, but so that its arrays can be frozen."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Linear(nn.Module):
    """Computes x @ weight.T + bias, with a weight that can be quantized in place and can take an adapter."""

    active = 1  # how many matrices of this shape a token goes through
    is_sensitive = False  # a sensitive layer is never quantized and takes no adapter
    fake_quantizer: Any = None  # runs the layer under quantization-aware training. See adapters/qat.py

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.weight = mx.zeros((outputs, inputs))
        self.__dict__["quantization"] = None  # nn.Module would take a tuple for a container of parameters
        if bias:
            self.bias = mx.zeros(outputs)

    def __call__(self, x: mx.array) -> mx.array:
        if self.fake_quantizer:
            return self.fake_quantizer(self, x)
        if "bias" not in self:
            return self.product(x)
        bias = self["bias"].astype(x.dtype)  # as an attribute, a module's array takes six times as long to find
        # Adding within the product spares a pass over the result.
        return self.product(x) + bias if self.quantization else mx.addmm(bias, x, self["weight"].astype(x.dtype).T)

    def product(self, x: mx.array) -> mx.array:
        """Returns x @ weight.T, without the bias."""
        return self.times(x, self.stored())

    def times(self, x: mx.array, weight: Weight) -> mx.array:
        """Returns `product` with another weight in place of its own."""
        return quantized_product(x, weight) if isinstance(weight, Packed) else x @ weight.astype(x.dtype).T

    def stored(self) -> Weight:
        """Returns the weight as it is held, which is packed if it is quantized."""
        if self.quantization:
            return Packed(self["weight"], self["scales"], self.get("biases"), self.quantization)
        return self["weight"]

    def store(self, weight: Weight) -> None:
        """Replaces the weight with one that may be packed."""
        self.pop("scales", None)
        self.pop("biases", None)
        self.__dict__["quantization"] = weight.quantization if isinstance(weight, Packed) else None
        self.weight = weight.weight if isinstance(weight, Packed) else weight
        if isinstance(weight, Packed):
            self.scales = weight.scales
            if weight.biases is not None:
                self.biases = weight.biases

    def dense(self) -> mx.array:
        """Returns the weight in floats, unpacked if it is quantized."""
        return unpacked(self.stored())

    def quantize(self, quantization: Quantization) -> None:
        self.store(quantized(self.weight, quantization))

    def dequantize(self) -> None:
        self.store(self.dense())


class Embedding(Linear):
    """Holds a table that `lookup` reads. Calling it computes logits, as a tied output head does."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__(width, count)

    def lookup(self, indices: mx.array) -> mx.array:
        return self.fake_quantizer.lookup(self, indices) if self.fake_quantizer else unpacked(self.stored(), indices)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = mx.zeros(width), eps

    def __call__(self, x: mx.array, factor: float = 1) -> mx.array:
        """Returns the normed input times `factor`, which is folded into the weight to spare a pass."""
        weight = self.weight if factor == 1 else self.weight.astype(mx.float32) * factor
        return mx.fast.rms_norm(x, weight.astype(x.dtype), self.eps)


class CenteredNorm(RMSNorm):
    """Computes an RMS norm whose weight is stored as its difference from one."""

    rounded_to: mx.Dtype | None = None  # set under quantization-aware training, if the export stores the sum

    def __call__(self, x: mx.array, factor: float = 1) -> mx.array:
        weight = self.gain()
        return mx.fast.rms_norm(x, weight if factor == 1 else weight * factor, self.eps).astype(x.dtype)

    def gain(self) -> mx.array:
        gain = 1 + self.weight.astype(mx.float32)
        return gain if self.rounded_to is None else gain + mx.stop_gradient(gain.astype(self.rounded_to) - gain)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = mx.zeros(width), mx.zeros(width), eps

    def __call__(self, x: mx.array) -> mx.array:
        if device.prefers_numpy(x):  # where `layer_norm` is no kernel, and its variance takes most of its time
            return mx.fast.rms_norm(x - x.mean(axis=-1, keepdims=True), self.weight, self.eps) + self.bias
        return mx.fast.layer_norm(x, self.weight.astype(x.dtype), self.bias.astype(x.dtype), self.eps)


def _gelu_tanh(x: mx.array) -> mx.array:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x * sigmoid(x * (scale + 0.044715 * scale * x * x))


def _widened(formula: Activation) -> Activation:
    """Computes a float16 activation in float32, since a large input would overflow its terms or their gradients."""
    return lambda x: formula(x.astype(mx.float32)).astype(x.dtype) if x.dtype == mx.float16 else formula(x)


_FORMULAS: dict[str, Activation] = {
    "silu": lambda x: x * sigmoid(x),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "gelu": lambda x: x * (1 + mx.erf(x * 0.5**0.5)) * 0.5,
    "gelu_pytorch_tanh": _gelu_tanh,
    "gelu_new": _gelu_tanh,
}
_ACTIVATIONS = {name: _widened(formula) for name, formula in _FORMULAS.items()}


@cache  # so that all layers share one compiled function
def activation(name: str) -> Activation:
    """Returns the activation that transformers' configs call `name`."""
    if name not in _ACTIVATIONS:
        raise InputError(f"config.json asks for the activation {name!r}. Use a model with {', '.join(_ACTIVATIONS)}.")
    return device.compiled(_ACTIVATIONS[name], shapeless=True)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, names: tuple[str, str] = ("fc1", "fc2")):
        super().__init__()
        self.first, self.second = names
        self[self.first] = Linear(inputs, hidden, bias=True)
        self[self.second] = Linear(hidden, outputs, bias=True)
        self.act = activation(act)

    def __call__(self, x: mx.array) -> mx.array:
        return self[self.second](self.act(self[self.first](x)))


class GatedMLP(nn.Module):
    """Computes down(act(gate(x)) * up(x)), as Llama's MLP does."""

    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Linear(inputs, hidden, bias), Linear(inputs, hidden, bias)
        self.down_proj = Linear(hidden, outputs, bias)
        self.act = activation(act)
        self.token_values = hidden  # the width of what it holds for a token, for the memory prediction

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(gated(self.act, self.gate_proj(x), self.up_proj(x)))


def convolved(history: mx.array, taps: mx.array) -> mx.array:
    """Applies a causal depthwise convolution: (..., earlier tokens + tokens, channels) -> (..., tokens, channels)."""
    length = history.shape[-2] - len(taps) + 1
    if length == 1:  # a step of generation, which this does in two kernel launches
        return (history * taps).sum(axis=-2, keepdims=True)
    mixed = history[..., :length, :] * taps[0]
    for shift in range(1, len(taps)):
        mixed = mixed + history[..., shift : shift + length, :] * taps[shift]
    return mixed
