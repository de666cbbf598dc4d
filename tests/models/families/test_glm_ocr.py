"""What is particular to GLM-OCR: its template, its draft layer, and limits that count two frames."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.editing import assert_refused, copied, edit_json, edit_tensors
from support.ours import tuned
from support.rows import picture
from transformers import Glm46VImageProcessorPil

from mlx_vlmtrain import export_adapter, load
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained
from mlx_vlmtrain.models.pretrained.weights import build_lazy_network


def test_published_metadata(shared):
    pretrained = Pretrained(shared / "glm-ocr")
    count = sum(tensor.size for _, tensor in tree_flatten(build_lazy_network(pretrained).parameters()))
    assert round(count / 1e9, 2) == 1.11
    assert pretrained.image_processor.geometry(672, 448, None).tokens == 24 * 16
    assert pretrained.image_processor.geometry(8400, 5600, None).tokens == 96 * 64


def test_each_answer_follows_the_default_prompt_and_ends_by_opening_a_turn(tiny):
    renderer = Pretrained(tiny("glm_ocr")).renderer
    texts = ["A?", "a", "B?", "<think>hm</think> b"]
    turns = [Turn(role, (text,)) for role, text in zip(["user", "assistant"] * 2, texts)]
    first, second = renderer.transcripts(turns)
    assert (
        first.text
        == "[gMASK]<sop><|user|>\nA?<|assistant|>\na<|user|>"
        == renderer.prompt(turns[:1]).text + "a<|user|>"
    )
    assert second.text == renderer.prompt(turns[:3]).text + "b<|user|>"
    assert [own.text[slice(*span)] for own in (first, second) for span in own.answers] == ["a<|user|>", "b<|user|>"]
    assert second.lost_reasoning and not first.lost_reasoning


def test_the_draft_layer_is_left_out_and_no_other(tiny):
    folder = copied(tiny("glm_ocr"))
    draft = {"model.language_model.layers.2.eh_proj.weight": mx.ones((64, 128))}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | draft)
    tuned(folder).save_adapter("adapter")
    export_adapter("adapter", "hf", "hf")
    assert json.loads(Path("hf/config.json").read_text())["text_config"]["num_nextn_predict_layers"] == 0
    edit_json(folder / "config.json", "text_config", num_nextn_predict_layers=0)
    assert_refused(lambda: load(folder), "layers.2.eh_proj")


@pytest.mark.parametrize("size", [(5, 9), (30, 41), (400, 400), (900, 130)])
def test_an_exported_budget_gives_our_size(tiny, size):
    pretrained = Pretrained(tiny("glm_ocr"))
    processor = Glm46VImageProcessorPil(
        **pretrained.image_settings.values | pretrained.image_processor.budget_settings(30)
    )
    ((_, down, across),) = processor(images=[picture(*size)])["image_grid_thw"]
    assert pretrained.image_processor.geometry(*size, 30).crops[0][:2] == (14 * across, 14 * down)
