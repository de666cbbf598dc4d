"""Exported = trained, as judged by the program that each format is for."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.consumers import (
    IMAGE_ROW,
    assert_each_consumer_has_our_loss,
    exported,
    mlx_vlm_loss,
    our_loss,
    row_for_mlx_vlm,
    trained,
    transformers_loss,
)
from support.editing import copied, edit_json, edit_tensors
from support.mlx_vlm_oracle import convert
from support.oracle import Oracle
from support.rows import picture, row
from support.tiny import FAMILIES
from transformers import AutoModelForImageTextToText

from mlx_vlmtrain import Collator, load

EVERYWHERE = {"train_projector": True, "train_vision": True}


@pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword)")
@pytest.mark.parametrize(("family", "train_type"), [("qwen2_vl", "lora"), ("qwen3_5", "full"), ("idefics2", "full")])
@pytest.mark.first_case
def test_each_consumer_has_our_loss(tiny, family, train_type):
    assert_each_consumer_has_our_loss(tiny, family, train_type)


@pytest.mark.parametrize("family", FAMILIES)
def test_base_that_transformers_saved_again(tiny, family):
    """With the head tied where the published model's is not, and the reverse."""
    base = tiny(family, original_format=False, tied=family not in ("qwen2_vl", "qwen3_vl", "qwen3_5"))
    model, item = trained(base), row_for_mlx_vlm(family)
    exported("mlx")
    assert mlx_vlm_loss("mlx", base, item) == our_loss(model, item)
    if family in ("qwen2_vl", "llava"):  # whose tensor names change when saved again
        exported("hf")
        assert transformers_loss("hf") == our_loss(model)


@pytest.mark.parametrize(
    ("family", "stored", "train_type"),
    [("qwen2_vl", False, "dora"), ("llava", False, "full"), ("qwen3_5", True, "lora"), ("idefics3", True, "dora")],
)
@pytest.mark.first_case
def test_fuses_onto_the_quantized_weights_that_training_saw(tiny, family, stored, train_type):
    base = convert(tiny(family), "base", bits=4, quantize_tower=family == "idefics3") if stored else tiny(family)
    model = trained(base, quantization_bits=None if stored else 4, train_type=train_type, **EVERYWHERE)
    exported("hf"), exported("mlx")
    assert transformers_loss("hf") == our_loss(model)
    assert mlx_vlm_loss("mlx", tiny(family), IMAGE_ROW) == our_loss(model)


@pytest.mark.parametrize(("family", "options"), [("qwen2_vl", {}), ("idefics3", {"tied": True})])
def test_quantized_export_is_the_same_model_in_mlx_vlm(tiny, family, options):
    base = tiny(family, **options)
    trained(base, train_projector=True)
    result = exported("mlx", quantization_bits=8)
    assert result.tuning_survived == pytest.approx(1, abs=0.05)
    assert result.logit_difference > 1e-3
    assert any(name.endswith("embed_tokens.scales") for name in mx.load("mlx/model.safetensors"))
    assert mlx_vlm_loss("mlx", base, IMAGE_ROW) == our_loss(load("mlx"))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "modules_to_save": ["merger", "model.language_model.norm"]},
        {"use_rslora": True, "target_modules": ["q_proj", "lm_head"]},  # on a tied head
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=["dora-and-whole-modules", "head", "tied-embedding"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_that_peft_wrote(tiny, settings):
    base = tiny("qwen2_vl")
    oracle = Oracle(base)
    oracle.model = get_peft_model(oracle.model, LoraConfig(**{"r": 4, "target_modules": ["v_proj"], **settings})).eval()
    with torch.no_grad():
        torch.manual_seed(0)
        for parameter in oracle.model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        expected = pytest.approx(oracle.loss([IMAGE_ROW]).item(), abs=1e-4)
    oracle.model.save_pretrained("adapter")
    exported("peft"), exported("hf")
    assert transformers_loss(base, "peft") == expected
    assert transformers_loss("hf") == expected


@pytest.mark.parametrize(
    ("family", "options", "budget"),
    [("qwen2_vl", {}, 16), ("qwen3_5", {}, 16), ("idefics3", {}, 20), ("idefics2", {"split": True}, 4)],
)
def test_image_budget_and_stop_tokens_travel(tiny, family, options, budget):
    base, item = tiny(family, **options), row([picture(400, 400), "What is this?"], "red")
    model = trained(base, max_image_tokens=budget)
    exported("hf")
    oracle = Oracle("hf")

    def image_tokens(oracle):
        return int((oracle.encode(**item)["input_ids"] == oracle.model.config.image_token_id).sum())

    assert image_tokens(oracle) == Collator(model)([item]).image_offsets[-1] < image_tokens(Oracle(base))
    assert Collator(load("hf"))([item]).image_offsets[-1] == image_tokens(oracle)
    assert oracle.model.generation_config.eos_token_id[0] == oracle.end_of_turn


def test_budget_replaces_image_settings_nested_in_the_processor(tiny):
    base = copied(tiny("idefics3"))
    settings = base / "preprocessor_config.json"
    edit_json(base / "processor_config.json", image_processor=json.loads(settings.read_text()))
    settings.unlink()
    trained(base, max_image_tokens=4)
    exported("hf")
    assert Oracle("hf").image_processor.do_image_splitting is False


@pytest.mark.parametrize("bits", [None, 4])
def test_sixteen_bit_base_gives_sixteen_bit_weights(tiny, bits):
    base = copied(tiny("qwen3_5"))
    edit_tensors(
        base / "model.safetensors",
        lambda tensors: {n: t if n.endswith("A_log") else t.astype(mx.bfloat16) for n, t in tensors.items()},
    )
    edit_json(base / "config.json", torch_dtype="bfloat16")
    trained(convert(base, "quantized", bits=bits) if bits else base, train_projector=True)
    for format in ("hf",) if bits else ("hf", "mlx"):
        assert exported(format).tuning_survived == pytest.approx(1, abs=0.05)
        tensors = mx.load(f"{format}/model.safetensors")
        assert {tensor.dtype for name, tensor in tensors.items() if not name.endswith("A_log")} == {mx.bfloat16}
        assert {tensor.dtype for name, tensor in tensors.items() if name.endswith("A_log")} == {mx.float32}
        assert "quantization" not in Path(format, "config.json").read_text()
    assert AutoModelForImageTextToText.from_pretrained("hf").dtype == torch.bfloat16
