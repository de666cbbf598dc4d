"""With top-p, top-k, min-p or a repetition penalty, what trains is the distribution that was sampled."""

import re
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.filters import penalized, support
from support.oracle import Oracle
from support.ours import assert_close, metrics, train, tuned
from support.peft_oracle import mirror
from support.rewards import SAMPLING, Listener, asked, count_calls, prompts, spread, train_on_rewards, watch_gradients

from mlx_vlmtrain import InputError, Trainer, load
from mlx_vlmtrain.adapters.tuning import set_tensors
from mlx_vlmtrain.kernels import cross_entropy
from mlx_vlmtrain.training.learner import Learner

FILTERS = {"top_k": 12, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.3}
TEMPERATURE, BETA, EPSILON = 0.7, 0.3, 0.1


def watch_rollouts(monkeypatch):
    return count_calls(
        monkeypatch, Learner, "gradients", lambda _, datums, *__: [r for d in datums for r in d.rollouts]
    )


class Twin:
    """transformers and PEFT, with our parameters of some moment."""

    def __init__(self, folder, parameters, allowed, tuning):
        ours, self.oracle, self.allowed = tuned(folder, **tuning), Oracle(folder), torch.tensor(allowed)
        set_tensors(ours.network, {name.removeprefix("network."): value for name, value in parameters.items()})
        self.gradients = mirror(ours, self.oracle)

    def logits(self, prompt, ids, penalty):
        inputs = self.oracle.encode(prompt["prompt"], prompt["images"], add_generation_prompt=True)
        first, tokens = inputs["input_ids"].shape[1], torch.tensor([ids])
        added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "mm_token_type_ids": 0 * tokens}
        inputs |= {key: torch.cat([inputs[key], more], dim=1) for key, more in added.items() if key in inputs}
        rows = self.oracle.forward(inputs)[first - 1 : -1]
        logits = torch.stack([penalized(row, ids[:place], penalty) for place, row in enumerate(rows)])
        return (logits / TEMPERATURE).masked_fill(~self.allowed, -torch.inf)


@pytest.mark.parametrize(
    ("filters", "tuning"),
    [
        (FILTERS, {}),
        ({"repetition_penalty": 0.5}, {}),  # which makes tokens repeat
        (FILTERS, {"target_modules": ["q_proj", "lm_head"]}),
    ],
)
@pytest.mark.first_case
def test_the_loss_of_a_later_epoch_is_that_of_transformers_within_the_sampled_support(
    tiny, monkeypatch, filters, tuning
):
    folder, listener, steps, prompt = tiny("llava"), Listener(), watch_gradients(monkeypatch), prompts()[1]
    monkeypatch.setattr(cross_entropy, "CHUNK_TOKENS", 16)
    tuned(folder, **tuning).save_adapter("start")
    settings = {"temperature": TEMPERATURE, "iters": 2, "adapter_path": "start", "max_completion_length": 24}
    settings |= {"beta": BETA, "ppo_epochs": 2, "epsilon": EPSILON, "learning_rate": 1e-2, **filters, **tuning}
    trainer = train_on_rewards(folder, [prompt], reward_functions=[listener], **settings)
    allowed, call = trainer._run.rollouts.distribution.allowed, listener.calls[-1]
    twins = [Twin(folder, steps[index][0], allowed, tuning) for index in (3, 2, 0)]

    rewards, losses, has_moved = torch.tensor(call["rewards"]), [], False
    for ids, advantage in zip(call["completion_ids"], (rewards - rewards.mean()) / (rewards.std() + 1e-4)):
        logits = [twin.logits(prompt, ids, filters["repetition_penalty"]) for twin in twins]
        kept = support(logits[1], **filters)
        has_moved |= not support(logits[2], **filters)[range(len(ids)), ids].all()
        now, sampled, reference = (
            x.masked_fill(~kept, -torch.inf).log_softmax(-1)[range(len(ids)), ids] for x in logits
        )
        ratio, log_ratio = (now - sampled.detach()).exp(), reference.detach() - now
        clipped = -torch.min(ratio * advantage, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantage)
        losses.append(clipped + BETA * ratio * (log_ratio.exp() - log_ratio - 1))
    loss = torch.cat(losses).mean()
    loss.backward()
    _, gradients, logged = steps[-1]
    assert has_moved == ("top_k" in filters)  # filtering the reference afresh would have left out a sampled token
    assert max(map(len, call["completion_ids"])) > 21  # past the penalty's window
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert tuning or 0 < logged["clipped_share"] < 1
    assert_close(gradients, {f"network.{name}": value for name, value in twins[0].gradients().items()})


def test_answers_are_sampled_as_often_as_training_thinks(tiny, monkeypatch):
    updates, size = watch_rollouts(monkeypatch), 800
    settings = {"algorithm": "ppo", "group_size": size, "max_completion_length": 2, "iters": 1, "ppo_epochs": 1}
    train_on_rewards(tiny("idefics3"), asked(1), **settings, temperature=0.5, top_k=3, repetition_penalty=0.5)
    answers = [tuple(own.sequence.ids[own.sequence.is_target]) for own in updates[0]]
    chances = {answer: np.exp(own.old_logprobs.sum()) for answer, own in zip(answers, updates[0])}
    assert 3 < len(chances) <= 9 and sum(chances.values()) == pytest.approx(1, abs=0.01)
    for answer, count in Counter(answers).items():
        assert abs(count - size * chances[answer]) < 4 * np.sqrt(size * chances[answer]) + 1


@pytest.mark.each_device
def test_a_token_that_was_alone_in_its_support_is_certain_under_every_model(tiny, monkeypatch):
    updates = watch_rollouts(monkeypatch)
    train_on_rewards(tiny("qwen2_vl"), asked(2), algorithm="ppo", iters=2, beta=0.1, top_k=1, learning_rate=0.1)
    assert not any(own.old_logprobs.any() or own.ref_logprobs.any() for own in updates[-1]) and updates[-1]


@pytest.mark.gpu_only
def test_in_16_bits_every_first_ratio_is_1_and_no_token_is_impossible(tiny, monkeypatch):
    updates, steps = watch_rollouts(monkeypatch), watch_gradients(monkeypatch)
    settings = {"iters": 2, "ppo_epochs": 2, "beta": 0.1, "epsilon": 1e-3, "dtype": "bfloat16", "top_p": 0.3}
    train_on_rewards(tiny("qwen2_vl"), asked(2), **settings, repetition_penalty=1.2, max_completion_length=16)
    assert [logged["clipped_share"] for *_, logged in steps[::2]] == [0, 0]
    assert min(min(own.old_logprobs.min(), own.ref_logprobs.min()) for own in updates[-1]) > -10


@pytest.mark.slow
def test_a_tight_limit_is_kept_and_changes_nothing(tiny, monkeypatch, on_cpu):
    settings = {"iters": 1, "group_size": 8, "max_completion_length": 40, **FILTERS}
    steps, limit = watch_gradients(monkeypatch), 0.001
    train_on_rewards(tiny("qwen2_vl"), asked(3), output_path="roomy", **settings)
    for _ in range(3):  # sampling and training each name what they need
        try:
            Trainer(
                tiny("qwen2_vl"), asked(3), SAMPLING | settings | {"max_memory_gb": limit, "reward_functions": spread}
            )
        except InputError as refusal:
            limit = float(re.findall(r"max_memory_gb=([\d.]+)", str(refusal))[-1])
    before = mx.get_active_memory() / 1e9
    tight = train_on_rewards(tiny("qwen2_vl"), asked(3), max_memory_gb=limit, **settings).check()
    (one,), (other,) = metrics("roomy"), metrics("run")
    assert tight.micro_batches > 3 and other["peak_memory_gb"] - before <= limit and one["reward"] == other["reward"]
    assert_close(steps[1][1], steps[0][1])


@pytest.mark.slow
def test_validation_a_reward_model_and_the_report_work_with_filters(tiny):
    pairs = [row | {"chosen": "red", "rejected": "a blue dog"} for row in asked(2)]
    train(tiny("qwen2_vl"), pairs, algorithm="reward", iters=1, output_path="judge")
    with pytest.raises(InputError, match=r"draws none\. Drop temperature and top_k"):
        load(adapter_path="judge", lazy=True).predict(pairs, temperature=1, top_k=3)
    rows, settings = asked(4, answer="red"), {"reward_model": "judge", "iters": 2, "report_rows": 2, **FILTERS}
    train_on_rewards(tiny("qwen2_vl"), rows[:2], val_data=rows[2:], **settings)
    assert 0 < metrics("run", "val_reward")[-1]["val_kl"] < 1 and "Swapped" in Path("run/report.html").read_text()
