"""The losses and gradients of GRPO, PPO and a reward model, from transformers and the formulas alone."""

import numpy as np
import pytest
import torch
from support.oracle import Oracle
from support.ours import assert_close, train, tuned
from support.peft_oracle import mirror
from support.rewards import Listener, prompts, train_on_rewards, watch_gradients
from support.rows import ragged_rows, row

from mlx_vlmtrain.adapters.tuning import set_tensors

TEMPERATURE, BETA, EPSILON = 0.8, 0.3, 0.1
WRITABLE = ("<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>")
WRITABLE += ("<|quad_start|>", "<|quad_end|>")


class Twin:
    """transformers and PEFT, with our parameters of some moment."""

    def __init__(self, folder, parameters, **settings):
        ours, self.oracle = tuned(folder, **settings), Oracle(folder)
        set_tensors(ours.network, {k.removeprefix("network."): v for k, v in parameters.items() if "network." in k})
        self._gradients = mirror(ours, self.oracle)
        self.head = {k: torch.tensor(np.array(v), requires_grad=True) for k, v in parameters.items() if "head." in k}
        self.head = {name: value for name, value in self.head.items() if name.startswith("score_head")}
        self.oracle.model.get_output_embeddings().register_forward_hook(
            lambda _, given, __: setattr(self, "hidden", given[0][0])
        )

    def gradients(self):
        own = {f"network.{name}": value for name, value in self._gradients().items()}
        return own | {name: value.grad.numpy() for name, value in self.head.items()}

    def scores(self):
        return self.hidden @ self.head["score_head.weight"] + self.head["score_head.bias"]

    def read(self, prompt, ids):
        """Each sampled token's log-probability, and the value before it."""
        inputs = self.oracle.encode(prompt["prompt"], prompt["images"], add_generation_prompt=True)
        first, tokens = inputs["input_ids"].shape[1], torch.tensor([ids])
        added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "mm_token_type_ids": 0 * tokens}
        inputs |= {key: torch.cat([inputs[key], more], dim=1) for key, more in added.items() if key in inputs}
        logits = self.oracle.forward(inputs)[first - 1 : -1] / TEMPERATURE
        tokenizer = self.oracle.tokenizer
        stops = ["<|endoftext|>"] if self.oracle.family in ("qwen2_vl", "qwen3_vl") else []  # by generation_config.json
        banned = [
            number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special and number != self.oracle.end_of_turn and token.content not in (*stops, *WRITABLE)
        ]
        mask = torch.zeros(logits.shape[1])
        mask[banned], mask[len(tokenizer) :] = -torch.inf, -torch.inf
        chosen = (logits + mask).log_softmax(-1)[range(len(ids)), ids]
        return chosen, self.scores()[first - 1 : -1] if self.head else None


def last_update(tiny, monkeypatch, family, tuning, **settings):
    """Our last optimizer step, and for each of its answers: the group's rewards, its own, and three readings of it."""
    folder, listener, steps = tiny(family), Listener(), watch_gradients(monkeypatch)
    tuned(folder, **tuning).save_adapter("start")
    settings |= {"temperature": TEMPERATURE, "iters": 2, "adapter_path": "start", "group_size": 3}
    train_on_rewards(folder, prompts(), reward_functions=[listener], **settings, **tuning)
    now, sampled, reference = (Twin(folder, steps[index][0], **tuning) for index in (-1, len(steps) // 2, 0))
    by_pictures, answers = {len(prompt["images"]): prompt for prompt in prompts()}, []
    for call in listener.calls[-4:]:
        parts = [part for turn in call["prompts"][0] if isinstance(turn["content"], list) for part in turn["content"]]
        prompt = by_pictures[sum(part["type"] == "image" for part in parts)]
        for ids, reward in zip(call["completion_ids"], call["rewards"]):
            with torch.no_grad():
                fixed = sampled.read(prompt, ids), reference.read(prompt, ids)[0]
            answers.append((torch.tensor(call["rewards"]), reward, now.read(prompt, ids), *fixed))
    return steps[-1], now, answers


def clipped(now, sampled, advantages, high=EPSILON):
    ratio = (now - sampled).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + high) * advantages)


@pytest.mark.parametrize(
    ("family", "beta", "uses", "tuning"),
    [
        ("qwen2_vl", 0, 1, {}),
        ("idefics3", BETA, 1, {"train_projector": True}),
        ("qwen3_5", BETA, 1, {"target_modules": ["in_proj_qkv", "o_proj"]}),
        ("llava", BETA, 2, {"target_modules": ["q_proj", "down_proj", "lm_head"]}),
    ],
)
def test_grpo(tiny, monkeypatch, family, beta, uses, tuning):
    clipping = {"epsilon": EPSILON, "epsilon_high": 0.15, "learning_rate": 1e-2} if uses > 1 else {}
    found = last_update(tiny, monkeypatch, family, tuning, beta=beta, ppo_epochs=uses, **clipping)
    (_, gradients, logged), twin, answers = found
    losses = []
    for rewards, reward, (now, _), (sampled, _), reference in answers:
        advantage = (reward - rewards.mean()) / (rewards.std() + 1e-4)
        kl = (reference - now).exp() - (reference - now) - 1
        losses.append(clipped(now, sampled, advantage, high=0.15) + beta * kl * (now - sampled).exp())
    loss = torch.cat(losses).mean()
    loss.backward()
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert uses == 1 or 0 < logged["clipped_share"] < 1
    assert not beta or logged["kl"] > 1e-2
    assert_close(gradients, twin.gradients())


@pytest.mark.parametrize(("family", "gamma", "trust"), [("llava", 1, 1), ("qwen3_vl", 0.9, 0.8)])
def test_ppo(tiny, monkeypatch, family, gamma, trust):
    settings = {"algorithm": "ppo", "beta": BETA, "epsilon": EPSILON, "gamma": gamma, "gae_lambda": trust}
    (_, gradients, logged), twin, answers = last_update(tiny, monkeypatch, family, {}, learning_rate=6e-3, **settings)
    advantages = []
    for _, reward, _, (sampled, values), reference in answers:
        rewards = -BETA * (sampled - reference).clamp(min=0)
        rewards[-1] += reward
        deltas = rewards + gamma * torch.cat([values[1:], torch.zeros(1)]) - values
        advantages += [
            sum((gamma * trust) ** n * delta for n, delta in enumerate(deltas[t:])) for t in range(len(deltas))
        ]
    advantages = torch.stack(advantages)
    now, values, sampled, old = (torch.cat([a[i][j] for a in answers]) for i, j in ((2, 0), (2, 1), (3, 0), (3, 1)))
    returns, whitened = (
        advantages + old,
        (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt(),
    )
    errors = torch.max((values - returns) ** 2, (old + (values - old).clamp(-0.2, 0.2) - returns) ** 2)
    loss = clipped(now, sampled, whitened).mean() + 0.1 * 0.5 * errors.mean()
    loss.backward()
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert logged["value_loss"] == pytest.approx(0.5 * errors.mean().item(), abs=1e-4)
    assert 0 < logged["clipped_share"] < 1 and old.abs().max() > 0.05
    assert_close(gradients, twin.gradients())


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_reward_model(tiny, monkeypatch, family):
    folder, steps = tiny(family), watch_gradients(monkeypatch)
    chosen = ragged_rows()[:4]
    rejected = [own | {"messages": [*own["messages"][:-1], row("", "two")["messages"][1]]} for own in chosen]
    pairs = [
        {"chosen": a["messages"], "rejected": b["messages"], "images": a["images"]} for a, b in zip(chosen, rejected)
    ]
    train(folder, pairs, algorithm="reward", iters=3, learning_rate=3e-3)
    parameters, gradients, logged = steps[-1]
    twin = Twin(folder, parameters)

    def score(side):
        twin.oracle.forward(twin.oracle.turns(side)[-1][0])  # through the token that ends the turn
        return twin.scores()[-1]

    better, worse = (torch.stack([score(side) for side in sides]) for sides in (chosen, rejected))
    loss = (-torch.nn.functional.logsigmoid(better - worse) + 0.001 * (better + worse).abs()).mean()
    loss.backward()
    assert steps[0][2]["loss"] == pytest.approx(np.log(2)) and loss.item() < 0.68
    assert logged["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_close(gradients, twin.gradients())
