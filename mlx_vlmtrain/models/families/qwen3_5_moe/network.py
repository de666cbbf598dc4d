from typing import Any

import mlx.core as mx

from ...layers.basic import GatedMLP
from ...layers.experts import Router
from ..qwen3_vl_moe.network import Mixture


class SharedMixture(Mixture):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.shared_expert = GatedMLP(width, config.shared_expert_intermediate_size, width, config.hidden_act)
        self.shared_expert_gate = Router(width, 1)

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) + mx.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)
