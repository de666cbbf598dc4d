"""What GRPO and PPO sample, what that costs, and that splitting or stopping the work changes nothing."""

import json
import re
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.ours import adapter, assert_close, log_probabilities, metrics
from support.rewards import SAMPLING, Listener, asked, count_calls, prompts, spread, train_on_rewards, watch_gradients
from support.rows import picture

from mlx_vlmtrain import Callback, InputError, Trainer
from mlx_vlmtrain.inference.engine import Engine
from mlx_vlmtrain.inference.sampler import Sampler
from mlx_vlmtrain.models.network import Network
from mlx_vlmtrain.training.learner import Learner


def low_ids(completion_ids, **_):
    return [np.mean([token < 150 for token in ids]) for ids in completion_ids]


@pytest.mark.each_device
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_held_out_reward_rises(tiny, algorithm):
    settings = {"algorithm": algorithm, "iters": 12, "val_data": asked(12)[8:], "learning_rate": 1e-2}
    settings |= {"beta": 0.01, "steps_per_eval": 12}
    result = train_on_rewards(tiny("idefics3"), asked(8), reward_functions=[low_ids], **settings).train()
    first, *_, last = metrics("run", "val_reward")
    assert (first["step"], first["val_kl"]) == (0, 0) and last["val_kl"] > 0.01
    assert last["val_reward"] > first["val_reward"] + 0.2
    assert (result.val_reward, result.val_loss) == (last["val_reward"], -last["val_reward"])
    assert "validation reward" in str(result) and "loss" not in str(result).partition("The adapter")[0]


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "qwen3_5"])
@pytest.mark.first_case
def test_a_picture_is_encoded_once_and_a_prompt_is_computed_twice(tiny, monkeypatch, family):
    encoded = count_calls(monkeypatch, Network, "encode", lambda _, crops, *__: len(crops))
    passes = count_calls(monkeypatch, Network, "__call__", lambda _, batch, *__: len(batch.packing.image_slots))
    num_seqs = count_calls(monkeypatch, Sampler, "_step", lambda sampler: len(sampler._answers))
    trainer = train_on_rewards(tiny(family), prompts(), iters=1, cache=False, group_size=8)
    images = [image for example in trainer._run.data.train for image in example.images]
    assert sum(encoded) == sum(len(image.geometry.crops) for image in images)
    assert passes == [sum(image.geometry.tokens for image in images)] * 2
    assert num_seqs[0] == 32 and len(num_seqs) <= 5


def test_control_tokens_are_never_sampled_and_the_rest_as_often_as_training_thinks(tiny):
    listener = Listener()
    settings = {"group_size": 1500, "max_completion_length": 1, "temperature": 3, "learning_rate": 0, "iters": 1}
    trainer = train_on_rewards(tiny("idefics3"), asked(1), reward_functions=[listener], **settings)
    counts = Counter(ids[0] for ids in listener.calls[0]["completion_ids"])
    plan, vocabulary = trainer._run.rollouts, trainer._run.rollouts.vocabulary
    assert [token for token in map(vocabulary.token, counts) if not token or re.fullmatch("<.+>", token)] in (
        [],
        ["<end_of_utterance>"],
    )

    engine = Engine(
        trainer.model.network, trainer._run.spec.example_builder.image_processor, None, distribution=plan.distribution
    )
    example, tokens = plan.examples[0], np.flatnonzero(plan.distribution.allowed)
    each = type(example)(example.conversation, tuple(plan.prompts[0].prompt.continued([token]) for token in tokens))
    chances = np.exp(log_probabilities(engine, [each]))
    assert chances.sum() == pytest.approx(1, abs=1e-4)
    likely = np.argsort(chances)[-30:]
    assert sum(counts[token] for token in tokens[likely]) / 1500 == pytest.approx(chances[likely].sum(), abs=0.04)


def test_equal_groups_cost_no_backward_pass_and_stay_in_the_divisor(tiny, monkeypatch):
    def only_the_first(number, **given):
        return spread(**given) if number[0] == 0 else [1.0] * len(number)

    rows = [row | {"number": number} for number, row in enumerate(asked(4))]
    calls = count_calls(monkeypatch, Learner, "gradients", lambda _, datums, count, *rest: (len(datums), count))
    train_on_rewards(tiny("qwen2_vl"), rows, reward_functions=[only_the_first], iters=1)
    (line,) = metrics("run")
    assert calls == [(1, line["tokens"])] and line["tokens"] == 16 * line["completion_length"]
    assert line["equal_groups"] == 0.75


@pytest.mark.parametrize(
    ("settings", "advice"), [({}, "do not tell them apart"), ({"temperature": 1e-4}, "raise temperature")]
)
def test_a_run_of_equal_groups_says_what_that_means(tiny, monkeypatch, capsys, settings, advice):
    forward = count_calls(monkeypatch, Engine, "forward", lambda *_: 1)
    train_on_rewards(
        tiny("qwen2_vl"), asked(4), reward_functions=[lambda completions: [0] * len(completions)], **settings
    )
    said = capsys.readouterr().err
    assert said.count("every answer got the same reward") == 1 and advice in said
    assert not forward and advice in Path("run/report.html").read_text().replace("--", "")  # a page shows flags


def test_the_kl_term_holds_no_second_copy_of_the_model(tiny, on_cpu):
    class Held(Callback):
        def on_update(self, metrics):
            held.append(metrics["active_memory_gb"] * 1e9)

    held, before = [], mx.get_active_memory()
    trainer = train_on_rewards(tiny("qwen2_vl"), asked(2), beta=0.1, iters=2, lora_rank=1, callbacks=[Held()])
    assert held[-1] - before < 1.5 * trainer.check().weights_gb * 1e9
    assert metrics("run")[0]["kl"] == 0 < metrics("run")[1]["kl"]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.first_case
def test_a_tight_limit_is_kept_and_changes_nothing(tiny, monkeypatch, on_cpu, algorithm):
    rows = [{"image": picture(300, 300, seed), "question": "Colour?"} for seed in range(3)]
    settings = {"algorithm": algorithm, "iters": 1, "ppo_epochs": 1, "group_size": 8, "max_completion_length": 40}
    steps = watch_gradients(monkeypatch)
    roomy = train_on_rewards(tiny("qwen2_vl"), rows, output_path="roomy", **settings).check()
    limit = 0.001
    for _ in range(3):  # sampling and training each name what they need
        try:
            Trainer(tiny("qwen2_vl"), rows, SAMPLING | settings | {"max_memory_gb": limit, "reward_functions": spread})
        except InputError as refusal:
            limit = float(re.findall(r"max_memory_gb=([\d.]+)", str(refusal))[-1])
    before = mx.get_active_memory() / 1e9
    tight = train_on_rewards(tiny("qwen2_vl"), rows, max_memory_gb=limit, **settings).check()
    (one,), (other,) = metrics("roomy"), metrics("run")
    assert tight.micro_batches > 3 and other["computed_tokens"] > one["computed_tokens"]
    assert other["peak_memory_gb"] - before <= limit < roomy.peak_memory_gb / 2
    assert one["reward"] == other["reward"]
    assert_close(steps[1][1], steps[0][1])


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.first_case
def test_a_resumed_run_is_the_same_to_the_bit(tiny, on_cpu, algorithm):
    class Pause(Callback):
        def on_update(self, metrics):
            trainer.stop()

    def lines(folder):
        return [
            {k: v for k, v in line.items() if "second" not in k and "_gb" not in k} for line in metrics(folder, "step")
        ]

    settings = {**SAMPLING, "algorithm": algorithm, "beta": 0.1, "iters": 3, "batch_size": 2, "report_rows": 0}
    settings |= {"reward_functions": [spread]}
    Trainer(tiny("qwen2_vl"), prompts(), settings | {"output_path": "whole"}, val_data=asked(2)).train()
    for status in ("paused", "paused", "finished"):
        config = settings | {"output_path": "run"}
        trainer = Trainer(tiny("qwen2_vl"), prompts(), config, val_data=asked(2), callbacks=[Pause()])
        assert trainer.train().status == status
    assert lines("run") == lines("whole")
    assert all((adapter("run")[name] == tensor).all() for name, tensor in adapter("whole").items())


def test_the_report_has_the_curves_and_the_answers(tiny):
    def shown(completions, log_extra, log_metric, **given):
        log_extra("note", ["<b>seen</b>"] * len(completions))
        log_metric("calls", 1)
        return spread(**given)

    rows = asked(6, answer="red")
    train_on_rewards(
        tiny("qwen2_vl"), rows[:4], val_data=rows[4:], reward_functions=[shown, "anls"], iters=2, report_rows=2
    )
    page = Path("run/report.html").read_text()
    titles = (
        "Held-out reward",
        "Tokens in an answer",
        "KL from the start",
        "Reward: anls",
        "Sampled answers",
        "Swapped",
    )
    assert [title for title in titles if title not in page] == []
    assert "&lt;b&gt;seen" in page and "<b>seen" not in page and "Training loss" not in page
    assert metrics("run")[0]["logged/calls"] == 1
    assert "--reward-functions shown anls" in json.loads(Path("run/run.json").read_text())["command"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 1}, "Give 2 or more"),
        ({"fast": True}, "fast=True would train another"),
        ({"lora_dropout": 0.1}, "lora_dropout would train another"),
        ({"temperature": 0}, "above 0"),
        ({"gamma": 1.5}, "at most 1"),
        ({"algorithm": "dpo", "beta": 0}, "beta must be above 0"),
        ({"algorithm": "sft", "reward_model": "runs/judge"}, "reward_model.*grpo.*ppo"),
        ({"reward_weights": "heavy"}, "a list of numbers"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):  # before the model or the data is looked at
        Trainer("no-model", "no-data", {"algorithm": "grpo", **settings})


def test_the_defaults_are_trls(tiny):
    config = Trainer(tiny("qwen2_vl"), asked(2, answer="red"), {"algorithm": "grpo"}).config
    assert (config.group_size, config.max_completion_length, config.temperature) == (8, 512, 1)
    assert (config.beta, config.epsilon) == (0, 0.2)
    assert Trainer(tiny("qwen2_vl"), asked(2, answer="red"), {"algorithm": "grpo", "beta": 0.1}).config.beta == 0.1


def test_room_for_the_answer_is_kept_by_shrinking_the_picture_and_never_by_cutting_it(tiny):
    rows = [{"image": picture(560, 560), "question": "Colour?", "answer": "red"}]
    settings = {"algorithm": "grpo", "max_seq_length": 300, "max_completion_length": 150}
    (prompt,) = Trainer(tiny("qwen2_vl"), rows, settings)._run.rollouts.prompts
    assert 100 < prompt.prompt.length <= 150
    with pytest.raises(InputError, match=r"row 1: it needs .* lower max_completion_length, which takes 250"):
        Trainer(tiny("qwen2_vl"), rows, settings | {"max_completion_length": 250})
