"""A linear probe: written into the projector before tuning, and reported beside the tuned model."""

import json
import shutil
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from support.colours import SHADES, shade_rows
from support.consumers import IMAGE_ROW, exported, mlx_vlm_loss, our_loss, row_for_mlx_vlm, transformers_loss
from support.mlx_vlm_oracle import mlx_vlm_logits
from support.oracle import Oracle
from support.ours import adapter, frozen_batch, losses, metrics, train, write_rows
from support.rows import picture, row
from support.tiny import quick_for

from mlx_vlmtrain import InputError, Trainer, load
from mlx_vlmtrain.evaluation.linear_probe import LinearProbe
from mlx_vlmtrain.models.features import Features
from mlx_vlmtrain.training.probe import as_written, name_directions, one_hot

PROBED = {"probe": True, "batch_size": 9, "iters": 2}


def test_the_written_map_gives_a_picture_the_probes_own_class():
    random = np.random.default_rng(0)
    labels = [f"class {number % 4}" for number in range(80)]
    means = 5 + np.tile(random.normal(size=(4, 32)), (20, 1)) + random.normal(size=(80, 32))
    tokens = means[:, None] + random.normal(size=(80, 16, 32))
    samples = np.concatenate([tokens.mean(axis=1, keepdims=True), tokens], axis=1)
    probe = LinearProbe.fit(samples[:40], labels[:40], Counter(labels))
    assert np.mean(np.array(probe.answers(samples[40:, 0])) == labels[40:]) > 0.9
    written = as_written(probe, samples[:40], np.eye(4, 32))
    scores = samples[40:, 0] @ np.array(written.read)
    assert np.mean(np.array(probe.classes)[scores.argmax(axis=1)] == probe.answers(samples[40:, 0])) > 0.95
    added = np.linalg.norm(tokens @ np.array(written.read @ written.write), axis=-1).mean()
    assert added == pytest.approx(np.linalg.norm(tokens, axis=-1).mean(), rel=0.1)


def test_classes_that_look_alike_or_are_named_alike_are_written_far_apart(tiny):
    centres, labels = np.array([[9.0, 0, 0], [9, 5, 0], [0, 0, 9]]), ["a", "b", "c"] * 30
    means = np.tile(centres, (30, 1)) + np.random.default_rng(0).normal(size=(90, 3))
    probe = LinearProbe.fit(np.stack([means, means], axis=1), labels, Counter(labels))

    def likeness(own):
        return np.corrcoef(centres @ own.weight + own.bias)[0, 1]

    mixed = one_hot(probe, means, labels)
    assert likeness(probe) > 0.5 and likeness(mixed) < 0
    assert np.mean(np.array(mixed.answers(means)) == labels) > 0.95
    names = ["red dog", "red dog dog", "blue"]
    trainer = Trainer(tiny("qwen2_vl"), [row([picture(56, 56, n), "?"], name) for n, name in enumerate(names)])
    directions = name_directions(trainer.model.network, trainer._run.splits.data.examples, names)
    np.testing.assert_allclose(directions @ directions.T, 1.5 * np.eye(3) - 0.5, atol=1e-5)


@pytest.mark.parametrize("family", quick_for("qwen3_vl", "idefics2", "gemma3"))
def test_every_family_trains_on_it_with_fast_and_merges_it_into_the_projector(tiny, family):
    base, rows = tiny(family), shade_rows(range(9))
    model = train(base, rows, **PROBED, fast=True, learning_rate=0).model
    probed = losses(model, rows)
    assert np.abs(probed - losses(load(base), rows)).max() > 1e-2
    assert metrics("run")[0]["loss"] == pytest.approx(probed.mean(), abs=1e-4)
    np.testing.assert_allclose(model.target_losses(frozen_batch(model, rows)), probed, atol=1e-4)
    stored = load(adapter_path="run")
    np.testing.assert_array_equal(losses(stored, rows), probed)
    Path("run/probe.safetensors").unlink()  # which leaves the merged layer
    merged = load(adapter_path="run")
    assert stored.network.probe and not merged.network.probe
    np.testing.assert_allclose(losses(merged, rows), probed, atol=1e-3)


@pytest.mark.parametrize("family", quick_for("qwen2_vl"))
def test_every_export_has_it(tiny, family):
    base, item = tiny(family), row_for_mlx_vlm(family)
    model = train(base, shade_rows(range(9)), **PROBED, output_path="adapter").model
    for result in map(exported, ("hf", "mlx", "peft")):
        assert result.logit_difference < 1e-3 and result.tuning_survived == pytest.approx(1, abs=1e-3)
    assert transformers_loss("hf") == our_loss(model) == transformers_loss(base, "peft")
    assert mlx_vlm_loss("mlx", base, item) == our_loss(model, item)
    if item is IMAGE_ROW:
        ((inputs, first),) = Oracle(base).turns(item)
        logits = torch.tensor(mlx_vlm_logits(base, inputs, "adapter")[first - 1 : -1])
        assert torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, first:]).item() == our_loss(model)


def test_a_gguf_file_has_the_merged_layer(tiny):
    train(tiny("qwen2_vl"), shade_rows(range(9)), **PROBED, output_path="adapter")
    assert exported("gguf").logit_difference < 1e-3
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader("gguf/mmproj.gguf").tensors}
    for name in ("weight", "bias"):
        np.testing.assert_array_equal(tensors[f"mm.2.{name}"], adapter("adapter")[f"vision_tower.merger.mlp.2.{name}"])


@pytest.mark.each_device
@pytest.mark.parametrize(
    "settings", [{"fast": True}, {"train_projector": True}, {"train_vision": True}, {"train_type": "full"}]
)
def test_a_resumed_run_has_the_probe_that_it_began_with(tiny, settings):
    base, rows = tiny("qwen2_vl"), shade_rows(range(9))
    whole = train(base, rows, **PROBED, **settings, output_path="whole").model
    train(base, rows, **PROBED, **settings, max_minutes=1e-9)
    train(base, rows, **PROBED, **settings)
    assert [line["loss"] for line in metrics("run")] == pytest.approx([line["loss"] for line in metrics("whole")])
    np.testing.assert_allclose(losses(load(adapter_path="run"), rows), losses(whole, rows), atol=1e-4)


@pytest.mark.parametrize("settings", [{"fast": True}, {"train_projector": True}])
def test_a_run_goes_on_from_an_adapter_that_has_one(tiny, settings):
    rows = shade_rows(range(9))
    first = train(tiny("qwen2_vl"), rows, **PROBED, output_path="first").model
    second = train(None, rows, adapter_path="first", iters=1, learning_rate=0, **settings).model
    for model in (second, load(adapter_path="run")):
        np.testing.assert_allclose(losses(model, rows), losses(first, rows), atol=1e-3)


def test_no_picture_is_encoded_twice_and_the_base_is_scored_without_it(tiny, monkeypatch):
    encoded, encode = [], Features._encode
    monkeypatch.setattr(Features, "_encode", lambda self, images: encoded.extend(images) or encode(self, images))
    base, rows = tiny("qwen2_vl"), shade_rows(range(12))
    evaluation = train(base, rows[:9], val_data=rows[9:], **PROBED, fast=True).evaluate(max_tokens=2)
    assert len(encoded) == 12
    assert evaluation.base["loss"] == pytest.approx(losses(load(base), rows[9:]).mean(), abs=1e-4)


def test_the_scores_of_classes_stand_beside_the_probe_and_the_commonest_class(tiny):
    rows = shade_rows([*range(12), 14])
    held = write_rows(shade_rows(range(20, 29)), "held.jsonl")
    result = Trainer(tiny("qwen2_vl"), rows, {"iters": 4, "output_path": "run", "val_data": held}).train()
    scores = result.evaluation.to_dict()
    assert (scores["probe"]["exact_match"], scores["commonest"]["exact_match"]) == (1, pytest.approx(1 / 3))
    assert "linear probe" in result.evaluation.verdict and "probe=True" in result.evaluation.verdict
    assert all(words in Path("run/report.html").read_text() for words in ("Linear probe", "Commonest class"))
    lines = [json.loads(line) for line in Path("run/predictions.jsonl").read_text().splitlines()]
    assert {line["commonest"] for line in lines} == {SHADES[14 % 3]}
    shutil.move("run", "moved")
    again = load(adapter_path="moved").evaluate(held, max_tokens=2)
    assert again.baselines == result.evaluation.baselines and "linear probe" in repr(again)
    other = [row([picture(56, 56, 50 + seed), "Shape?"], "round") for seed in range(2)]
    assert not load(adapter_path="moved").evaluate(other, max_tokens=2).baselines


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([row([picture(56, 56, n), "Count?"], str(n)) for n in range(6)], {}, "labels that recur"),
        (
            [row([picture(56, 56, n), f"Has it {n}?"], ("yes", "no")[n % 2]) for n in range(6)],
            {},
            "different questions",
        ),
        ([*shade_rows(range(9)), row("Colour?", "red")], {}, "no picture"),
        (shade_rows(range(9)), {"algorithm": "grpo", "max_completion_length": 2}, "sft"),
    ],
)
def test_rows_that_a_picture_alone_cannot_answer_are_refused(tiny, rows, settings, cause):
    with pytest.raises(InputError, match=f"probe.*{cause}"):
        Trainer(tiny("qwen2_vl"), rows, {"probe": True, "val_fraction": 0, **settings})
