"""Qwen3.5 with routed experts and a shared one."""

from ..recipe import LAYER, Keys, Names
from .qwen3_5 import Qwen35
from .qwen3_vl_moe import MIXTURE_NAMES, mixture_keys


class Qwen35Mixture(Qwen35):
    architecture = "qwen35moe"

    @property
    def mlp_width(self) -> int:
        return self.text.shared_expert_intermediate_size

    def decoder_names(self) -> Names:
        shared = {
            LAYER + r"mlp\.shared_expert\.(gate|up|down)_proj": r"blk.\1.ffn_\2_shexp",
            LAYER + r"mlp\.shared_expert_gate": r"blk.\1.ffn_gate_inp_shexp",
        }
        return super().decoder_names() | MIXTURE_NAMES | shared

    def decoder_keys(self) -> Keys:
        return super().decoder_keys() | mixture_keys(self.text) | {"expert_shared_feed_forward_length": self.mlp_width}


RECIPE = Qwen35Mixture
