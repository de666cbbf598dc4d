"""This module builds complete checkpoints of every family, small enough to train in a test."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from mlx_vlmtrain.models.families import registry
from support import configs
from support.families import module_of
from support.templates import TEMPLATES
from support.tokenizer import make_tokenizer

_ZERO_CENTRED = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Gemma3RMSNorm")
_TYPES = [family.model_types[0] for family in registry.FAMILIES]
EVERY_FAMILY = [*_TYPES, *(f"{name}-{kind}" for name in _TYPES for kind in getattr(module_of(name), "VARIANTS", ()))]
# Those that the detailed tests run on. TEST_FAMILIES=gemma3,gemma4-moe chooses others.
FAMILIES = os.getenv("TEST_FAMILIES", "qwen2_vl,qwen3_5,llava").split(",")


def quick_for(*families):
    """Returns every family as parameters of a test, with all but these marked as slow."""
    return [pytest.param(name, marks=() if name in families else pytest.mark.slow) for name in EVERY_FAMILY]


def build(family, folder, *, shard=False, original_format=True, seed=0, **options):
    """Save a random float32 checkpoint. Other options go to the family's function in `configs`.

    With `original_format=False`, tensor names and config.json are those of a transformers 5 re-save.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    family, _, variant = family.partition("-")
    module = module_of(family)
    tokenizer = module.tokenizer() if module else make_tokenizer(family)
    template = module.TEMPLATE if module else TEMPLATES[family]
    tokenizer.chat_template = template[variant or None] if isinstance(template, dict) else template
    tokenizer.model_max_length = 4096
    tokenizer.save_pretrained(folder)

    options |= {"variant": variant} if variant else {}
    files = (module.files if module else getattr(configs, family))(tokenizer, **options)
    files["config"] |= {"model_type": family, "torch_dtype": "float32"}
    _write(folder / "config.json", files["config"])
    with torch.random.fork_rng():
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
        torch.manual_seed(seed)
        _randomize(model, len(tokenizer))
        with torch.no_grad():
            getattr(module, "adjust", lambda model: None)(model)
    model.save_pretrained(folder, max_shard_size="400KB" if shard else "1GB", save_original_format=original_format)

    (folder / "generation_config.json").unlink()
    if not original_format:
        del files["config"]
    elif family in ("llava", "gemma3"):
        _restore_clip_names(folder)
    elif hasattr(module, "as_published"):
        module.as_published(folder)
    for name, content in files.items():
        _write(folder / f"{name}.json", content)
    return folder


@torch.no_grad()
def _randomize(model, used_tokens):
    """Keep activations near unit size. With the default initialization, images and positions barely move the loss."""
    for name, weight in sorted(model.named_parameters()):
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            # Logits spread by about 2, and can reach 16: enough for an adapter to become sure through a frozen head.
            weight.normal_(0, 0.25)
            weight[used_tokens:] *= 0.01  # Greedy decoding must not pick an id that has no token.
        elif name.endswith("A_log"):
            weight.uniform_(-3, 0)  # Slow decay, so that a state leaking between sequences shows.
        elif re.search(r"(position_embedding|pos_embed)\.weight$|class_embedding$|latents$", name):
            weight.normal_(0, 0.5)
        elif name.endswith("bias"):
            weight.normal_(0, 0.1)
        elif weight.ndim == 1:
            # These add 1 to their weights at run time.
            zero_centred = type(model.get_submodule(name.rpartition(".")[0])).__name__ in _ZERO_CENTRED
            weight.normal_(0 if zero_centred else 1, 0.2)
            if name.endswith("_model.norm.weight") and not zero_centred:
                weight[::2] *= -1  # Otherwise a tied head mostly repeats the last token, whatever the context.
        elif ".experts." in name:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0, weight[0].numel() ** -0.5)


def _restore_clip_names(folder):
    """Published towers have a `vision_model` level, which transformers 5 leaves out of a model built from a config."""

    def rename(tensors):
        return {re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", k): v for k, v in tensors.items()}

    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(rename(tensors), path, metadata={"format": "pt"})
    for path in folder.glob("*.index.json"):
        index = json.loads(path.read_text())
        _write(path, index | {"weight_map": rename(index["weight_map"])})


def _write(path, content):
    path.write_text(json.dumps(content, indent=2) + "\n")
