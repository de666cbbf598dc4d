"""This module computes the loss of an export in each of the programs that read it."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from mlx_vlmtrain import export_adapter, load
from support.mlx_vlm_oracle import mlx_vlm_logits
from support.oracle import Oracle
from support.ours import adapter, losses, tuned
from support.rows import ragged_rows

TEXT_ROW, IMAGE_ROW = ragged_rows()[:2]
# On pictures mlx-vlm differs from transformers: in Idefics2's tower, in Qwen3-VL-MoE's, whose two kinds of GELU it
# exchanges, and in where Gemma 4's images attend both ways.
_TEXT_ALONE = ("idefics2", "qwen3_vl_moe", "gemma4-dense", "gemma4-moe")


def trained(base, **settings):
    model = tuned(base, **settings)
    model.save_adapter("adapter")
    return model


def exported(format, source="adapter", **options):
    return export_adapter(source, format, format, **options)


def transformers_loss(folder, peft=None):
    oracle = Oracle(folder)
    if peft:
        oracle.model = PeftModel.from_pretrained(oracle.model, peft).eval()
    else:
        _, problems = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values())
    with torch.no_grad():
        return oracle.loss([IMAGE_ROW]).item()


def mlx_vlm_loss(folder, base, item):
    ((inputs, first),) = Oracle(base).turns(item)
    logits = torch.tensor(mlx_vlm_logits(folder, inputs)[first - 1 : -1])
    return torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, first:]).item()


def our_loss(model, item=IMAGE_ROW):
    return pytest.approx(losses(model, [item]).mean(), abs=1e-4)


def row_for_mlx_vlm(family):
    return TEXT_ROW if family in _TEXT_ALONE else IMAGE_ROW


def assert_each_consumer_has_our_loss(tiny, family, train_type):
    base, item = tiny(family), row_for_mlx_vlm(family)
    model = trained(base, train_type=train_type, lora_rank=4, lora_alpha=10, train_projector=True, train_vision=True)
    expected = our_loss(model)

    results = [exported(format) for format in ("hf", "mlx", "peft")[: 2 if train_type == "full" else 3]]
    for result in results:
        assert result.logit_difference < 1e-3
        assert result.tuning_survived == pytest.approx(1, abs=1e-3)
        assert not result.warnings
    assert transformers_loss("hf") == expected
    assert mlx_vlm_loss("mlx", base, item) == our_loss(model, item)
    assert losses(load("hf" if train_type == "lora" else "mlx"), [IMAGE_ROW]).mean() == expected
    if train_type != "full":
        assert transformers_loss(base, "peft") == expected
        load(adapter_path="peft").save_adapter("back")
        np.testing.assert_equal(adapter("back"), adapter("adapter"))
