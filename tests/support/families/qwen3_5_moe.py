"""Qwen3.5 with routed experts and a shared one."""

from support import configs
from support.families.qwen3_vl_moe import as_mixture
from support.templates import TEMPLATES
from support.tokenizer import make_tokenizer

TEMPLATE = TEMPLATES["qwen3_5"]


def tokenizer():
    return make_tokenizer("qwen3_5")


def files(tokenizer, tied=False, **options):
    text = {"shared_expert_intermediate_size": 128, "num_hidden_layers": 2}
    text["layer_types"] = ["linear_attention", "full_attention"]
    made = as_mixture(configs.qwen3_5(tokenizer, tied, **options), "qwen3_5_moe", "Qwen3_5Moe", **text)
    del made["config"]["text_config"]["intermediate_size"]
    return made
