"""The loss of distillation and its gradient, from transformers and the formula alone."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.oracle import Oracle
from support.ours import assert_close, metrics, tuned
from support.peft_oracle import mirror
from support.rewards import count_calls, prompts, watch_gradients
from support.rows import ragged_rows
from support.teaching import distill

from mlx_vlmtrain.adapters.tuning import set_tensors
from mlx_vlmtrain.data.example import TOP_TOKENS
from mlx_vlmtrain.kernels import cross_entropy
from mlx_vlmtrain.kernels.top_logprobs import logprobs_with_rest, top_logprobs
from mlx_vlmtrain.objectives.distill import IMPOSSIBLE, generalized_jsd
from mlx_vlmtrain.training.learner import Learner


def jsd(student, teacher, beta):
    """Of probabilities, summed over tokens."""

    def kl(first, second):
        return (first * (first / second).log()).sum()

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = beta * teacher + (1 - beta) * student
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def probabilities(oracle, prompt, ids):
    inputs = oracle.encode(prompt["prompt"], prompt["images"], add_generation_prompt=True)
    first, tokens = inputs["input_ids"].shape[1], torch.tensor([ids])
    added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "mm_token_type_ids": 0 * tokens}
    inputs |= {key: torch.cat([inputs[key], more], dim=1) for key, more in added.items() if key in inputs}
    return oracle.forward(inputs)[first - 1 : -1].double().softmax(-1)


def with_rest(probabilities, tokens):
    top = probabilities.gather(-1, tokens)
    return torch.cat([top, 1 - top.sum(-1, keepdim=True)], -1)


@pytest.mark.parametrize(
    ("answers", "beta"),
    [
        *((answers, beta) for answers in ("the teacher's", "sampled") for beta in (0, 0.5, 1)),
        ("the rows' own", 0.2),  # which would show the mixture's two sides swapped
    ],
)
def test_the_loss_and_its_gradient_are_those_of_the_formula(tiny, monkeypatch, answers, beta):
    monkeypatch.setattr(cross_entropy, "CHUNK_TOKENS", 4)
    small, large, asked = tiny("qwen2_vl"), tiny("qwen2_vl", seed=1), prompts()[:3]
    steps = watch_gradients(monkeypatch)
    batches = count_calls(monkeypatch, Learner, "gradients", lambda _, datums, *rest: datums)
    rows = ragged_rows()[:3] if answers == "the rows' own" else asked
    distill(small, large, rows, beta=beta, lmbda=float(answers == "sampled"), learning_rate=3e-3)
    parameters, gradients, means = steps[-1]

    ours, student, teacher = tuned(small), Oracle(small), Oracle(large)
    set_tensors(ours.network, {name.removeprefix("network."): value for name, value in parameters.items()})
    expected, total, count = mirror(ours, student), 0, 0
    for datum in batches[-1]:
        prompt, ids = asked[datum.example.conversation.where.row - 1], datum.example.sequences[0].target_ids
        with torch.no_grad():
            theirs = probabilities(teacher, prompt, ids)
        own = probabilities(student, prompt, ids)
        if answers != "sampled":
            top = theirs.topk(TOP_TOKENS).indices
            own, theirs = with_rest(own, top), with_rest(theirs, top)
        total, count = total + jsd(own, theirs, beta), count + len(ids)
    (total / count).backward()
    assert len(batches[-1]) == 3 and means["loss"] == pytest.approx((total / count).item(), rel=1e-4)
    assert_close({name.removeprefix("network."): value for name, value in gradients.items()}, expected())


@pytest.mark.parametrize(("beta", "lmbda"), [(0, 0), (1, 0), (0.5, 1)])
def test_a_model_that_teaches_itself_has_no_loss(tiny, beta, lmbda):
    rows = [*prompts()[:2], *ragged_rows()[2:]]
    distill(tiny("qwen2_vl"), tiny("qwen2_vl"), rows, beta=beta, lmbda=lmbda, iters=1, batch_size=6)
    (update,) = metrics("run")
    assert abs(update["loss"]) < 1e-6 and update["grad_norm"] < 1e-4 and update["rows"] == 6


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_the_top_tokens_bound_the_whole_divergence_from_below(beta):
    student, teacher = 3 * mx.random.normal((2, 50, 400), key=mx.random.key(0))
    tokens, top = top_logprobs(teacher, TOP_TOKENS)
    coarse = generalized_jsd(logprobs_with_rest(student, tokens), top, beta)
    whole = generalized_jsd(*(own - mx.logsumexp(own, axis=-1, keepdims=True) for own in (student, teacher)), beta)
    assert (coarse > 0).all() and (coarse < whole).all()


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("others", [-8, -np.inf], ids=["unlikely", "forbidden"])
def test_probability_outside_the_top_tokens_is_drawn_back(beta, others):
    """The student is like the teacher among the top tokens, where renormalizing would see no fault."""
    teacher = mx.array([[0.0] * 3 + [others] * 97])
    student = mx.array([[0.0] * 3 + [-8.0] * 96 + [3.0]])
    tokens, top = top_logprobs(teacher - mx.arange(100) / 1e4, TOP_TOKENS)
    loss, gradient = mx.value_and_grad(
        lambda x: generalized_jsd(logprobs_with_rest(x, tokens, IMPOSSIBLE), top, beta).sum()
    )(student)
    assert 0.4 < loss < 30 and gradient[0, 99] > 0.1 and (gradient[0, :3] < 0).all()


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_student_that_is_sure_has_a_finite_gradient(beta):
    teacher, student = mx.zeros((1, 100)).at[0, 0].add(8), mx.zeros((1, 100)).at[0, 0].add(200).astype(mx.bfloat16)
    tokens, top = top_logprobs(teacher, TOP_TOKENS)
    loss, gradient = mx.value_and_grad(
        lambda x: generalized_jsd(logprobs_with_rest(x, tokens, IMPOSSIBLE), top, beta).sum()
    )(student)
    assert 0 < loss < 10 and mx.isfinite(gradient).all()
