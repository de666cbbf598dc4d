"""Reward models: training one, scoring with it, and learning from it."""

import csv
import re
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.ours import metrics, train
from support.rewards import SAMPLING, asked, job, spread
from support.rows import picture

from mlx_vlmtrain import Callback, InputError, Trainer, export_adapter, load
from mlx_vlmtrain.adapters.tuning import without_adapters

COLOURS = ("red", "blue", "green", "black")


def pairs(seeds):
    rejected = COLOURS[1:]
    return [
        {"image": picture(56, 56, seed), "prompt": "Colour?", "chosen": "red", "rejected": rejected[seed % 3]}
        for seed in seeds
    ]


@pytest.fixture(scope="module")
def judge(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    settings = {"algorithm": "reward", "learning_rate": 3e-3, "cache": False}
    train(tiny("idefics3"), pairs(range(8)), val_data=pairs(range(8, 12)), output_path=folder, **settings)
    return folder


def test_sft_then_a_336_pixel_reward_model_then_ppo_of_a_224_pixel_policy(tiny):
    policy, larger = tiny("llava", image_size=224), tiny("llava", image_size=336, seed=1)
    rows = [*asked(1, answer="red"), *asked(1, answer="blue")]
    train(policy, rows, iters=15, learning_rate=2e-2, output_path="sft")
    settings = {"algorithm": "reward", "iters": 10, "steps_per_eval": 10, "learning_rate": 2e-2}
    judged = train(larger, pairs(range(2)), val_data=pairs([8, 9]), **settings)
    assert judged.train().val_reward_accuracy == 1

    settings = {"algorithm": "ppo", "adapter_path": "sft", "reward_model": "run", "output_path": "ppo", "iters": 3}
    settings |= {"batch_size": 1, "max_completion_length": 2, "learning_rate": 3e-3, "group_size": 16}
    trainer = train(policy, asked(2), val_data=asked(5)[4:], **settings)
    first, *_, last = (line["val_reward"] for line in metrics("ppo", "val_reward"))
    assert last > first + 1
    assert trainer.model.generate("Colour?", [picture(56, 56, 4)], max_tokens=2) == "red"
    (seen,) = {
        image.geometry.tokens for own in trainer._run.rollouts.reward.model._prompts.values() for image in own.images
    }
    assert (trainer.check().image_tokens["max"], seen) == (256, 576)


def test_predict_scores_rows_and_pairs_as_validation_did(judge):
    model, rows = load(adapter_path=judge), pairs(range(8, 12))
    results = model.predict([*rows, *asked(1, answer="red"), *asked(1, answer="")], "scores.csv")
    margins = [result["score"] - result["rejected_score"] for result in results[:4]]
    last = metrics(judge, "val_reward_accuracy")[-1]
    assert sum(margins) / 4 == pytest.approx(last["val_reward_margin"], abs=1e-4) and last["val_reward_accuracy"] == 1
    assert results[4].keys() >= {"answer", "score"} and "is empty" in results[5]["error"]
    assert [float(line["score"]) for line in list(csv.DictReader(Path("scores.csv").read_text().splitlines()))[:5]] == [
        result["score"] for result in results[:5]
    ]
    assert "Held-out accuracy" in (judge / "report.html").read_text()


def test_another_family_is_judged_on_its_text(tiny, judge):
    def as_predict_would(completions, **_):
        seen.extend(completions)
        return [None] * len(completions)

    seen, settings = [], SAMPLING | {"reward_model": judge, "reward_functions": as_predict_would, "iters": 1}
    train(tiny("qwen2_vl"), asked(1), **settings, reward_weights=[1, 2])
    rows = [
        {"messages": [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": text}]}
        for text in seen[4:]
    ]
    scores = [
        result["score"]
        for result in load(adapter_path=judge).predict(
            [asked(1)[0] | row for row in rows], config={"ignore": "question"}
        )
    ]
    assert metrics("run")[0]["reward"] == pytest.approx(2 * sum(scores) / 4, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"train_projector": True}, {"quantization_bits": 8}])
def test_one_base_is_held_once(tiny, judge, settings):
    class Compare(Callback):
        def on_update(self, metrics):
            networks = trainer.model.network, trainer._run.rollouts.reward.model._engine.network
            with without_adapters(networks[0]), without_adapters(networks[1]):
                ours, theirs = (dict(tree_flatten(network.parameters())) for network in networks)
            shared.update({name: tensor.nbytes for name, tensor in theirs.items() if ours.get(name) is tensor})
            stored = dict(tree_flatten(load(tiny("idefics3")).network.parameters()))
            assert all(mx.array_equal(tensor, stored[name]) for name, tensor in theirs.items())

    shared, config = {}, SAMPLING | settings | {"reward_model": judge, "iters": 1}
    trainer = Trainer(tiny("idefics3"), asked(1), config, callbacks=[Compare()])
    trainer.train()
    planned = trainer.check().sampling["reward_model"]
    assert planned["shared_gb"] * 1e9 == pytest.approx(sum(shared.values()))
    parts = {"decoder", "lm_head", "tower", "projector"} - ({"projector"} if settings else set())
    assert {name.split(".")[0] for name in shared} == (set() if "quantization_bits" in settings else parts)


def test_both_models_are_checked_and_planned_before_the_weights_load(tiny, judge):
    settings = {"algorithm": "ppo", "reward_model": judge, "max_completion_length": 4}
    with pytest.raises(InputError, match="both models' weights") as refusal:
        Trainer(tiny("llava"), asked(1), settings | {"max_memory_gb": 1e-4})
    summary = Trainer(tiny("llava"), asked(1), settings).check()
    assert summary.weights_gb > 1.5 * summary.sampling["reward_model"]["own_gb"] > 0
    assert float(re.search(r"about ([\d.]+) GB", str(refusal.value))[1]) > summary.weights_gb
    long = [{"image": picture(56, 56), "question": "x"}]
    config = Path(shutil.copytree(judge, "short"), "adapter_config.json")
    config.write_text(config.read_text().replace('"max_seq_length": 4096', '"max_seq_length": 20'))
    with pytest.raises(InputError, match="row 1, as reward_model sees it") as refusal:
        Trainer(tiny("llava"), long, settings | {"reward_model": "short"})
    fix = str(refusal.value).partition("Fix: ")[2]
    assert fix.startswith("lower max_completion_length, which takes 4") and "max_seq_length" not in fix


def test_a_reward_model_is_not_taken_for_a_model_that_writes_nor_the_reverse(tiny, judge):
    model = load(adapter_path=judge)
    for use in (
        lambda: model.generate("Hi"),
        model.evaluate,
        model.audit,
        lambda: export_adapter(judge, "peft", "out"),
    ):
        with pytest.raises(InputError, match="is a reward model"):
            use()
    train(tiny("llava"), asked(1, answer="red"), iters=1)
    Path(shutil.copytree(judge, "headless"), "reward_head.safetensors").unlink()
    for given, message in (("run", "is not a reward model"), ("absent", "does not exist"), ("headless", "is missing")):
        with pytest.raises(InputError, match=message):
            Trainer(tiny("llava"), asked(1), {"algorithm": "ppo", "reward_model": given})


def test_a_reward_model_is_not_started_from_without_its_head(tiny, judge):
    for algorithm in ("sft", "grpo"):
        with pytest.raises(InputError, match=f"{algorithm}. would discard its head.* give it as reward_model"):
            Trainer(None, asked(1, answer="red"), {"algorithm": algorithm, "adapter_path": judge})


def test_another_models_head_is_refused(tiny, judge):
    head = Path(shutil.copytree(judge, "other"), "reward_head.safetensors")
    mx.save_safetensors(str(head), {"weight": mx.zeros(3), "bias": mx.zeros(())}, {"format_version": "1"})
    for use in (lambda: load(adapter_path="other"), lambda: job(tiny, asked(1), reward_model="other")):
        with pytest.raises(InputError, match=r"reward_head.safetensors is another model's: .* \(3,\)"):
            use()


def test_a_reward_model_is_never_shown_reasoning(tiny, judge):
    def trained_on(rows):
        (pair,) = job(tiny, rows, "qwen3_5", algorithm="reward").splits.train
        return [sequence.ids.tolist() for sequence in pair.sequences]

    plain = {"prompt": "Colour?", "chosen": "red", "rejected": "blue"}
    reasoned = plain | {"chosen": "<think>warm</think> red", "rejected": "<think>cold</think>blue"}
    assert trained_on([reasoned]) == trained_on([plain])
    one, other = load(adapter_path=judge).predict([plain, reasoned])
    assert (one["score"], one["rejected_score"]) == pytest.approx((other["score"], other["rejected_score"]), abs=1e-5)
    with pytest.raises(InputError, match="are the same, leaving aside any reasoning"):
        trained_on([reasoned | {"rejected": "<think>cold</think>red"}])


def test_an_answer_that_the_reward_model_cannot_read_has_no_reward(tiny, judge):
    panel = job(tiny, asked(1), reward_model=judge, reward_functions=spread, reward_weights=[1, 2]).rollouts.reward
    assert panel.total({"spread": 0.5}) is None
    assert (panel.total({"spread": 0.5, "reward_model": -3}), panel.total({"reward_model": -3})) == (-5.5, -6)


def test_a_reward_model_resumes_to_the_bit_and_can_be_trained_further(tiny, on_cpu):
    settings = {"algorithm": "reward", "iters": 3, "learning_rate": 3e-3, "lora_dropout": 0.1}
    train(tiny("qwen2_vl"), pairs(range(4)), output_path="whole", **settings)
    for _ in range(3):
        train(tiny("qwen2_vl"), pairs(range(4)), max_minutes=1e-9, **settings)
    for name in ("adapters.safetensors", "reward_head.safetensors"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()
    train(None, pairs(range(4)), algorithm="reward", iters=1, adapter_path="run", output_path="further", fast=True)
    assert metrics("further")[0]["loss"] < metrics("run")[-1]["loss"]
