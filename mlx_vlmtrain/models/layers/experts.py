"""A mixture of experts: many small MLPs, of which a router picks a few for each token."""

import mlx.core as mx
import mlx.nn as nn

from ...kernels.experts import expert_product
from ...kernels.gated import gated
from .basic import Linear, activation


class Router(Linear):
    """A small change here sends a token to other experts, so it is not quantized, and takes no adapter of ours."""

    is_sensitive = True


def choose_experts(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The experts of each token, and their shares, which add up to one. Each is (tokens, count)."""
    logits = logits.astype(mx.float32)
    chosen = mx.stop_gradient(mx.argpartition(logits, -count, axis=-1)[:, -count:])
    return chosen, mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1)


class ExpertLinear(Linear):
    """One weight of (experts, outputs, inputs)."""

    def __init__(self, experts: int, inputs: int, outputs: int, active: int) -> None:
        super().__init__(inputs, outputs)
        self.weight, self.active = mx.zeros((experts, outputs, inputs)), active

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:  # type: ignore[override]
        return expert_product(x, self._packed() if self.quantization else self.weight, experts)


class Experts(nn.Module):
    def __init__(self, count: int, active: int, width: int, hidden: int, act: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (ExpertLinear(count, width, hidden, active) for _ in range(2))
        self.down_proj = ExpertLinear(count, hidden, width, active)
        self.active, self.act = active, activation(act)
        self.token_values = active * (hidden + width // 2)  # for the memory prediction, as an MLP's hidden width

    def __call__(self, x: mx.array, chosen: mx.array, shares: mx.array) -> mx.array:
        """(tokens, width) -> (tokens, width)"""
        order = mx.argsort(chosen.flatten())  # of (tokens x active) pairs, by expert
        rows, experts = x[order // self.active], chosen.flatten()[order]
        hidden = gated(self.act, self.gate_proj(rows, experts), self.up_proj(rows, experts))
        outputs = self.down_proj(hidden, experts)[mx.argsort(order)].reshape(len(x), self.active, -1)
        return (shares.astype(x.dtype)[:, None] @ outputs).squeeze(1)
