"""Linear maps, norms and activations.

Each casts its parameters to its input's dtype, so a trained tensor can be kept in float32 in a 16-bit model.
Parameters start as unevaluated zeros: building a network costs no memory.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ...errors import InputError
from ...kernels import device

UNPACKED_VALUES = 2**22  # of a quantized weight at a time


class Quantization(NamedTuple):
    group_size: int
    bits: int
    mode: str = "affine"


class Parts(nn.Module):
    """A level of names with no behaviour. Arrays in a plain dict could not be frozen."""

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        dict.update(self, parts)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.weight = mx.zeros((outputs, inputs))
        self.__dict__["quantization"] = None  # nn.Module would take a tuple for a container of parameters
        if bias:
            self.bias = mx.zeros(outputs)

    def __call__(self, x: mx.array) -> mx.array:
        y = self.product(x)
        return y + self.bias.astype(x.dtype) if "bias" in self else y

    def product(self, x: mx.array, transpose: bool = True) -> mx.array:
        """x @ weight.T, or x @ weight, which carries a gradient back to the input."""
        if self.quantization is None:
            weight = self.weight.astype(x.dtype)
            return x @ (weight.T if transpose else weight)
        if not device.prefers_dense_product(x.size // x.shape[-1]):
            return mx.quantized_matmul(x, *self._packed(), transpose, *self.quantization)

        forward: Any = mx.custom_function(lambda x: self._unpacked_product(x, transpose))
        forward.vjp(lambda _, cotangent, __: self._unpacked_product(cotangent, not transpose))
        return forward(x)

    def _unpacked_product(self, x: mx.array, transpose: bool) -> mx.array:
        size = max(UNPACKED_VALUES // self.inputs, 1)
        results: list[mx.array] = []
        for start in range(0, self.outputs, size):
            rows = slice(start, start + size)
            # Waiting for the last product keeps one unpacked piece alive at a time.
            piece = self.rows(rows, after=results[-1] if results else x).astype(x.dtype)
            results.append(x @ piece.T if transpose else x[..., rows] @ piece)
        return mx.concatenate(results, axis=-1) if transpose else reduce(mx.add, results)

    def rows(self, indices: mx.array | slice, after: mx.array | None = None) -> mx.array:
        if self.quantization is None:
            return self.weight[indices]
        weight, scales, biases = self._packed()
        weight = weight if after is None else mx.depends(weight, after)
        return mx.dequantize(
            weight[indices], scales[indices], None if biases is None else biases[indices], *self.quantization
        )

    def dense(self) -> mx.array:
        return self.weight if self.quantization is None else mx.dequantize(*self._packed(), *self.quantization)

    def quantize(self, quantization: Quantization) -> None:
        self.weight, self.scales, *biases = mx.quantize(self.weight, *quantization)
        if biases:
            self.biases = biases[0]
        self.__dict__["quantization"] = quantization

    def dequantize(self) -> None:
        self.weight = self.dense()
        self.__dict__["quantization"] = None
        self.pop("scales", None)
        self.pop("biases", None)

    def _packed(self) -> tuple[mx.array, mx.array, mx.array | None]:
        return self.weight, self.scales, self.get("biases")


class Embedding(Linear):
    """A table read with `rows`. Called, it is the tied output head."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__(width, count)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = mx.zeros(width), eps

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.weight.astype(x.dtype), self.eps)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = mx.zeros(width), mx.zeros(width), eps

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.layer_norm(x, self.weight.astype(x.dtype), self.bias.astype(x.dtype), self.eps)


def _gelu_tanh(x: mx.array) -> mx.array:
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x * device.sigmoid(x * (slope + 0.044715 * slope * x * x))


_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "silu": lambda x: x * device.sigmoid(x),
    "quick_gelu": lambda x: x * device.sigmoid(1.702 * x),
    "gelu": lambda x: x * (1 + mx.erf(x * 0.5**0.5)) * 0.5,
    "gelu_pytorch_tanh": _gelu_tanh,
    "gelu_new": _gelu_tanh,
}


def activation(name: str) -> Callable[[mx.array], mx.array]:
    if name not in _ACTIVATIONS:
        raise InputError(f"config.json asks for the activation {name!r}. Use a model with {', '.join(_ACTIVATIONS)}.")
    return device.compiled(_ACTIVATIONS[name], shapeless=True)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, names: tuple[str, str] = ("fc1", "fc2")):
        super().__init__()
        self.first, self.second = names
        self[self.first], self[self.second] = Linear(inputs, hidden, bias=True), Linear(hidden, outputs, bias=True)
        self.act = activation(act)

    def __call__(self, x: mx.array) -> mx.array:
        return self[self.second](self.act(self[self.first](x)))


class GatedMLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Linear(inputs, hidden, bias), Linear(inputs, hidden, bias)
        self.down_proj = Linear(hidden, outputs, bias)
        self.act = activation(act)

    def __call__(self, x: mx.array) -> mx.array:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(self.act(gate) * up if device.is_gradient_free() else self._gated(gate, up))

    def _gated(self, gate: mx.array, up: mx.array) -> mx.array:
        """act(gate) * up. Taking its slope now keeps three of these wide arrays for the backward pass, not five."""
        fixed_gate, fixed_up = mx.stop_gradient(gate), mx.stop_gradient(up)
        (activated,), (slope,) = mx.vjp(self.act, [fixed_gate], [fixed_up])
        product: Any = mx.custom_function(lambda _gate, _up: mx.depends(activated * fixed_up, slope))
        product.vjp(lambda _, cotangent, __: (cotangent * slope, cotangent * activated))
        return product(gate, up)
