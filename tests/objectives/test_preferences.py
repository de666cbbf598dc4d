import math

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.oracle import Oracle
from support.ours import adapter, assert_close, metrics, train, tuned
from support.peft_oracle import mirror
from support.rows import picture, ragged_rows, row

from mlx_vlmtrain import Callback, InputError, TrainConfig, Trainer
from mlx_vlmtrain.training import reference

BETA = 0.3


def sides():
    """Chosen and rejected conversations, with 0 to 3 images."""
    for chosen, worse in zip(ragged_rows()[:4], ["two", "red and blue", "no", "a cat"]):
        yield chosen, {**chosen, "messages": [*chosen["messages"][:-1], row("", worse)["messages"][1]]}


def pairs():
    return [
        {
            "prompt": a["messages"][:-1],
            "chosen": a["messages"][-1:],
            "rejected": b["messages"][-1:],
            "images": a["images"],
        }
        for a, b in sides()
    ]


def log_probabilities(oracle):
    sums, counts = zip(*(oracle.row_loss(side) for pair in sides() for side in pair))
    return -torch.stack(sums).reshape(-1, 2), torch.tensor(counts).reshape(-1, 2)


@pytest.mark.parametrize(
    ("family", "algorithm", "other"),
    [
        ("qwen2_vl", "dpo", {"seed": 3}),
        ("llava", "dpo", {"image_size": 84}),
        ("qwen3_5", "dpo", None),
        ("idefics3", "orpo", None),
    ],
)
def test_loss_and_gradients_match_transformers(tiny, family, algorithm, other):
    start, oracle = tuned(tiny(family)), Oracle(tiny(family))
    start.save_adapter("start")
    their_gradients = mirror(start, oracle)
    settings = {"reference_model": tiny(family, **other)} if other else {}
    train(tiny(family), pairs(), algorithm=algorithm, beta=BETA, adapter_path="start", iters=1, grad_clip=0, **settings)

    policy, counts = log_probabilities(oracle)
    if algorithm == "dpo":
        frozen = log_probabilities(Oracle(tiny(family, **other)))[0] if other else policy
        rewards = BETA * (policy - frozen.detach())
        loss = -torch.nn.functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()
    else:
        mean = policy / counts
        rewards, odds = BETA * mean, mean.exp() / (1 - mean.exp())
        loss = (-mean[:, 0] - BETA * torch.nn.functional.logsigmoid((odds[:, 0] / odds[:, 1]).log())).mean()
    loss.backward()

    (line,) = metrics("run")
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert line["reward_margin"] == pytest.approx((rewards[:, 0] - rewards[:, 1]).mean().item(), abs=1e-4)
    assert line["computed_tokens"] < 0.6 * line["input_tokens"]
    state = mx.load("run/checkpoints/step-000001/state.safetensors")
    ours = {name: np.array(state[f"adam.m.network.{name}"]) / 0.1 for name in their_gradients()}
    assert_close(ours, their_gradients(), 1e-3)


def colour_pairs(seeds):
    return [
        {"image": picture(64, 64, seed), "prompt": "Colour?", "chosen": "red", "rejected": "blue"} for seed in seeds
    ]


@pytest.mark.parametrize("algorithm", ["dpo", "orpo"])
def test_the_held_out_margin_rises(tiny, algorithm):
    settings = {"algorithm": algorithm, "learning_rate": 3e-3, "val_data": colour_pairs(range(8, 12))}
    train(tiny("qwen2_vl"), colour_pairs(range(8)), **settings)
    first, second, third = metrics("run", "val_loss")
    assert first["val_reward_margin"] < second["val_reward_margin"] < third["val_reward_margin"]
    assert third["val_reward_accuracy"] == 1 and third["val_loss"] < first["val_loss"]
    if algorithm == "dpo":
        assert metrics("run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_the_reference_is_computed_once_even_across_a_resume(tiny, monkeypatch):
    class Pause(Callback):
        def on_update(self, metrics):
            trainer.stop()

    settings = {"algorithm": "dpo", "batch_size": 2, "epochs": 2, "learning_rate": 1e-3}
    train(tiny("qwen2_vl"), pairs(), output_path="whole", **settings)
    calls, compute = [], reference.Reference.log_probabilities
    monkeypatch.setattr(reference.Reference, "log_probabilities", lambda *given: calls.append(1) or compute(*given))
    trainer = Trainer(tiny("qwen2_vl"), pairs(), TrainConfig(output_path="run", **settings), callbacks=[Pause()])
    assert trainer.train().status == "paused"
    train(tiny("qwen2_vl"), pairs(), val_fraction=None, **settings)
    assert len(calls) == 1
    assert_close(adapter("run"), adapter("whole"))


def test_a_reference_with_other_target_tokens_is_refused(tiny):
    with pytest.raises(InputError, match=r"row 1: .* makes the target tokens .* same tokenizer"):
        Trainer(tiny("qwen2_vl"), pairs(), TrainConfig(algorithm="dpo", reference_model=tiny("llava")))
