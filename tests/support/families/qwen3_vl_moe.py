"""Qwen3-VL with experts in all but its first layer."""

from safetensors.torch import load_file, save_file

from support import configs
from support.templates import TEMPLATES
from support.tokenizer import make_tokenizer

TEMPLATE = TEMPLATES["qwen3_vl"]
# The width, an expert's width and twice that all differ, since the layouts are told apart by shape.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}


def tokenizer():
    return make_tokenizer("qwen3_vl")


def as_mixture(dense, model_type, name, **text):
    config = dense["config"]
    config["architectures"] = [f"{name}ForConditionalGeneration"]
    config["vision_config"]["model_type"] = model_type
    config["text_config"] |= EXPERTS | text | {"model_type": f"{model_type}_text"}
    return dense


def files(tokenizer, tied=False, dense_layers=1, **options):
    text = {"decoder_sparse_step": 1, "mlp_only_layers": list(range(dense_layers)), "norm_topk_prob": True}
    return as_mixture(configs.qwen3_vl(tokenizer, tied, **options), "qwen3_vl_moe", "Qwen3VLMoe", **text)


def as_published(folder):
    """Its experts were published transposed."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: x.mT if ".experts." in name else x for name, x in load_file(path).items()}
        save_file({name: x.clone().contiguous() for name, x in tensors.items()}, path, metadata={"format": "pt"})
