"""This module holds a mixture of experts: many small MLPs, of which a router picks a few for each token."""

import mlx.core as mx
import mlx.nn as nn

from ...kernels.activations import gated
from ...kernels.experts import expert_product
from ...kernels.quantized import Weight
from .basic import Linear, activation


class Router(Linear):
    """Scores the experts for each token. A small change picks other experts, so it is neither quantized nor adapted."""

    is_sensitive = True


def choose_experts(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Returns each token's top experts and their softmax weights, both as (tokens, count)."""
    logits = logits.astype(mx.float32)
    chosen = mx.stop_gradient(mx.argpartition(logits, -count, axis=-1)[:, -count:])
    return chosen, mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1)


class ExpertLinear(Linear):
    """Holds one projection of all experts, as a weight of (experts, outputs, inputs)."""

    def __init__(self, experts: int, inputs: int, outputs: int, active: int) -> None:
        super().__init__(inputs, outputs)
        self.weight, self.active = mx.zeros((experts, outputs, inputs)), active

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:  # type: ignore[override]
        return self.fake_quantizer(self, x, experts) if self.fake_quantizer else self.product(x, experts)

    def product(self, x: mx.array, experts: mx.array) -> mx.array:  # type: ignore[override]
        return self.times(x, self.stored(), experts)

    def times(self, x: mx.array, weight: Weight, experts: mx.array) -> mx.array:  # type: ignore[override]
        return expert_product(x, weight, experts)


class Experts(nn.Module):
    """Holds the gated MLPs of all experts, and runs each token through those that were chosen for it."""

    def __init__(self, count: int, active: int, width: int, hidden: int, act: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (ExpertLinear(count, width, hidden, active) for _ in range(2))
        self.down_proj = ExpertLinear(count, hidden, width, active)
        self.active, self.act = active, activation(act)
        self.token_values = active * (hidden + width // 2)  # for the memory prediction, as an MLP's hidden width

    def __call__(self, x: mx.array, chosen: mx.array, shares: mx.array) -> mx.array:
        """Returns the weighted sum of the chosen experts' outputs, as (tokens, width)."""
        order = mx.argsort(chosen.flatten())  # sorts the (tokens x active) pairs by expert
        rows, experts = x[order // self.active], chosen.flatten()[order]
        hidden = gated(self.act, self.gate_proj(rows, experts), self.up_proj(rows, experts))
        outputs = self.down_proj(hidden, experts)[mx.argsort(order)].reshape(len(x), self.active, -1)
        return (shares.astype(x.dtype)[:, None] @ outputs).squeeze(1)
