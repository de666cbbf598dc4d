"""This module holds the LoRA and DoRA layers, and their dropout.

Their tensors are float32, and are cast to the model's dtype.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..data.collate import Packing
from ..kernels import device
from ..kernels.experts import expert_product
from ..models.layers.basic import Linear


class TokenDropout:
    """Applies dropout with a mask that belongs to the token, and not to the batch.

    A mask depends only on the seed, the update, the sequence, the token's place and the layer. So it is the same under
    gradient checkpointing, when a run resumes, and however an update is split over micro-batches or ranks.
    """

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._keys: dict[int, mx.array] = {}

    @contextmanager
    def applied(self, packing: Packing, seeds: Sequence[Sequence[int]]) -> Iterator[None]:
        """Draws a key for each slot of a batch, from a seed for each sequence. Outside the block nothing is dropped."""
        keys = np.empty((len(packing.tokens), 2), np.uint32)
        for slots, seed in zip(packing.sequence_slots, seeds, strict=True):
            keys[slots] = np.random.default_rng(seed).integers(2**32, size=(len(slots), 2), dtype=np.uint32)
        # A layer sees either every slot or, at the decoder's end, the output slots.
        self._keys = {len(chosen): mx.array(chosen) for chosen in (keys[packing.output_slots], keys)}
        try:
            yield
        finally:
            self._keys = {}

    def __call__(self, x: mx.array, layer: int) -> mx.array:
        if not self._keys:
            return x
        keys = self._keys[len(x)] ^ mx.array([layer, 0], mx.uint32)  # (tokens, 2): a random key for each token
        kept = mx.vmap(lambda key: mx.random.bernoulli(1 - self.rate, x.shape[1:], key=key))(keys)
        return x * kept * (1 / (1 - self.rate))


class LoRALinear(nn.Module):
    """Computes `linear(x) + scale * (x @ lora_a) @ lora_b` (LoRA: Hu et al., 2021). `lora_b` starts at zero."""

    def __init__(self, linear: Linear, rank: int, scale: float, key: mx.array) -> None:
        super().__init__()
        self.linear, self.scale = linear, scale
        bound = linear.inputs**-0.5
        self.lora_a = mx.random.uniform(-bound, bound, (linear.inputs, rank), key=key)
        self.lora_b = mx.zeros((rank, linear.outputs))
        self.dropout: TokenDropout | None = None
        self.number = 0  # sets this layer's dropout apart from the others'

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__["_casts"] = {}  # a new tensor makes the kept casts stale
        super().__setitem__(name, value)

    def __call__(self, x: mx.array) -> mx.array:
        linear = self["linear"]
        if not linear.fake_quantizer:
            return self.added(linear(x), self.dropped(x))
        y, dropped = linear.fake_quantizer(self, x), self.dropped(x)
        return y if dropped is x else self.added(y, dropped - x)  # the merged weight has seen all of `x`

    def product(self, x: mx.array) -> mx.array:
        """Returns x @ fused_weight().T, with no bias or dropout, and without forming that weight."""
        return self.added(self["linear"].product(x), x)

    def dropped(self, x: mx.array) -> mx.array:
        return self.dropout(x, self.number) if self.dropout else x

    def added(self, y: mx.array, x: mx.array) -> mx.array:
        """Returns `y` plus the adapter's output for `x`. Adding within the product spares a pass over `y`."""
        a, b = self._cast(x.dtype)
        if self.scale == 1 or device.is_gradient_free():
            return mx.addmm(y, x @ a, b, alpha=self.scale)
        # With `alpha`, the backward pass would scale the wide side. This scales the narrow one: (tokens, rank).
        return mx.addmm(y, (x @ a) * self.scale, b)

    def _cast(self, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
        """Casts both tensors. Without a gradient it keeps the casts, or decoding would make them for each token."""
        a, b, casts = self["lora_a"], self["lora_b"], self._casts if device.is_gradient_free() else {}
        # A user's compiled training step replaces the tensors without calling `__setitem__`.
        if dtype not in casts or casts[dtype][0] is not a or casts[dtype][1] is not b:
            casts[dtype] = a, b, (a.astype(dtype), b.astype(dtype))
        return casts[dtype][2]

    def fused_weight(self) -> mx.array:
        """Returns the (outputs, inputs) weight with the adapter merged in, in float32."""
        return mx.addmm(self.linear.dense().astype(mx.float32), self.lora_b.T, self.lora_a.T, alpha=self.scale)


class ExpertLoRA(LoRALinear):
    """Gives each expert an adapter. Its tensors are (experts, outputs, inputs), as the experts' own are."""

    def __init__(self, linear: Linear, rank: int, scale: float, key: mx.array) -> None:
        super().__init__(linear, rank, scale, key)
        experts, bound = len(linear.weight), linear.inputs**-0.5
        self.lora_a = mx.random.uniform(-bound, bound, (experts, rank, linear.inputs), key=key)
        self.lora_b = mx.zeros((experts, linear.outputs, rank))

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:  # type: ignore[override]
        quantizer = self["linear"].fake_quantizer
        return quantizer(self, x, experts) if quantizer else self.product(x, experts)

    def product(self, x: mx.array, experts: mx.array) -> mx.array:  # type: ignore[override]
        a, b = self._cast(x.dtype)
        narrow = expert_product(x, a, experts)
        narrow = narrow if self.scale == 1 else narrow * self.scale
        return self["linear"].product(x, experts) + expert_product(narrow, b, experts)

    def fused_weight(self) -> mx.array:
        return mx.addmm(self.linear.dense().astype(mx.float32), self.lora_b, self.lora_a, alpha=self.scale)


class DoRALinear(LoRALinear):
    """Learns the direction of each output's weights by LoRA, and their length as `m` (DoRA: Liu et al., 2024)."""

    def __init__(self, linear: Linear, rank: int, scale: float, key: mx.array) -> None:
        super().__init__(linear, rank, scale, key)
        self._squared_norms = linear.dense().astype(mx.float32).square().sum(axis=1)
        self.m = self._squared_norms.sqrt()

    def __call__(self, x: mx.array) -> mx.array:
        dropped = self.dropped(x)
        if self.linear.fake_quantizer:
            y = self.linear.fake_quantizer(self, x)
            return y if dropped is x else y + self.product(dropped - x) - self.linear.product(dropped - x)
        y = self.product(dropped)
        if dropped is not x:  # as in PEFT, dropout touches the change alone
            y = y + self.linear.product(x - dropped)
        return y + self.linear.bias.astype(x.dtype) if "bias" in self.linear else y

    def product(self, x: mx.array) -> mx.array:
        y = super().product(x)
        return y + (self._gain() - 1).astype(x.dtype) * y  # the gain is near 1, where 16 bits would round it to 1

    def fused_weight(self) -> mx.array:
        weight = super().fused_weight()
        return weight * (self.m / mx.maximum(mx.linalg.norm(weight, axis=1), 1e-12))[:, None]

    def _gain(self) -> mx.array:
        """Returns `m` over each output's norm in W + s(AB)'. It expands the square, to form no matrix of W's size."""
        a, b = mx.stop_gradient(self.lora_a), mx.stop_gradient(self.lora_b) * self.scale
        weight = self.linear.scales if self.linear.quantization else self.linear.weight
        dtype = weight.dtype if mx.issubdtype(weight.dtype, mx.floating) else mx.float32
        cross = self.linear.product(a.T.astype(dtype)).astype(mx.float32)  # (WA)': (rank, outputs)
        squared = self._squared_norms + (b * (2 * cross + (a.T @ a) @ b)).sum(axis=0)
        return self.m * mx.rsqrt(mx.maximum(squared, 1e-24))
