"""Qwen3-VL with a mixture of experts."""

from typing import Any

from ..recipe import LAYER, Keys, Names
from ..refusal import no_gguf
from .qwen3_vl import Qwen3VL

MIXTURE_NAMES = {
    LAYER + r"mlp\.gate": r"blk.\1.ffn_gate_inp",
    LAYER + r"mlp\.experts\.(gate|up|down)_proj": r"blk.\1.ffn_\2_exps",
}


def mixture_keys(text: Any) -> Keys:
    return {
        "expert_count": text.num_experts,
        "expert_used_count": text.num_experts_per_tok,
        "expert_feed_forward_length": text.moe_intermediate_size,
    }


class Qwen3VLMixture(Qwen3VL):
    architecture = "qwen3vlmoe"

    def decoder_names(self) -> Names:
        return super().decoder_names() | MIXTURE_NAMES

    def decoder_keys(self) -> Keys:
        if self.text.mlp_only_layers or self.text.decoder_sparse_step != 1 or not self.text.num_experts:
            raise no_gguf(self.pretrained, "llama.cpp needs experts in every layer, and some of its layers have none")
        return super().decoder_keys() | mixture_keys(self.text)


RECIPE = Qwen3VLMixture
