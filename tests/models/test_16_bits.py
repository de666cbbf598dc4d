"""Every family in bfloat16 and float16 on the GPU's branches, against float32 on the CPU's."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from support.ours import complete, log_probabilities, loss_and_gradients, metrics, train, tuned
from support.rows import picture, ragged_rows
from support.tiny import EVERY_FAMILY

from mlx_vlmtrain import Collator
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.inference.sampler import SamplingParams
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.kernels import device
from mlx_vlmtrain.preprocessing.prepare import prepare_all

pytestmark = [pytest.mark.gpu_only, pytest.mark.parametrize("dtype", ["bfloat16", "float16"])]

ROWS = ragged_rows()[:3]
LOSS_EPSILONS = 4
GRADIENT_EPSILONS = 8  # for each decoder layer. Rounding the weights alone costs 1 to 2.5


def epsilon(dtype):
    return mx.finfo(getattr(mx, dtype)).eps


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


@contextmanager
def cpu_branches():
    with pytest.MonkeyPatch.context() as patch, mx.stream(mx.cpu):
        patch.setattr(device, "on_gpu", lambda: False)
        yield


@contextmanager
def routing(choose):
    """Routers pick their experts with `mx.argpartition`, which nothing else calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "argpartition", choose)
        yield


class Routes(list):
    """Rounding may send a token to another expert, which changes its gradient outright. Float32 then follows it."""

    partition = staticmethod(mx.argpartition)

    def record(self, logits, first_chosen, axis):
        self.append(self.partition(logits, first_chosen, axis))
        return self[-1]

    def follow(self, dtype, logits, first_chosen, axis):
        order, values = self.pop(0), np.array(logits)
        taken = np.take_along_axis(values, np.array(order), axis)[:, first_chosen:]
        shortfall = np.sort(values, axis)[:, first_chosen:].sum(axis) - taken.sum(axis)
        assert (shortfall < 2 * LOSS_EPSILONS * epsilon(dtype) * np.abs(values).max(axis)).all(), "not a near tie"
        return order


def results(folder, dtype):
    """The engine, its examples, their log-probabilities with no gradient, and the gradient of each part."""
    model = tuned(folder, dtype=dtype, train_projector=True, train_vision=True)
    assert model.network.dtype == getattr(mx, dtype)
    engine, example_builder = loaded_of(model).engine.for_inference(), loaded_of(model).spec.example_builder
    examples = prepare_all(read(ROWS), example_builder, None).examples
    _, gradients = loss_and_gradients(model, Collator(model, cache=False)(ROWS))
    return SimpleNamespace(
        engine=engine,
        prompt=example_builder.prompt(examples[1].conversation.turns[:-1], examples[1].images, False),
        example=examples[1],
        losses=log_probabilities(engine, examples),
        gradients={
            part: np.concatenate([gradients[name].ravel() for name in sorted(gradients) if name.startswith(part)])
            for part in ("tower", "projector", "decoder")
        },
    )


def with_answer(example, tokens):
    (sequence,) = example.sequences
    ids = sequence.ids.copy()
    ids[np.flatnonzero(sequence.is_target)[: len(tokens)]] = tokens
    return replace(example, sequences=(replace(sequence, ids=ids),))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_losses_gradients_and_answers(tiny, family, dtype):
    routes = Routes()
    with routing(routes.record):
        found = results(tiny(family), dtype)
    (answer,) = complete(found.engine, [found.prompt], SamplingParams(found.example.targets))
    answer = list(takewhile(lambda token: token != found.prompt.image_token_id, answer))
    with routing(routes.record):
        found.engine.logits(with_answer(found.example, answer))
    with cpu_branches(), routing(partial(routes.follow, dtype)):
        expected = results(tiny(family), "float32")
        logits = np.array(expected.engine.logits(with_answer(expected.example, answer)))[: len(answer)]

    assert 0 < relative_error(found.losses, expected.losses) < LOSS_EPSILONS * epsilon(dtype)
    layers = len(found.engine.network.decoder.layers)
    for part, gradient in expected.gradients.items():
        assert relative_error(found.gradients[part], gradient) < GRADIENT_EPSILONS * layers * epsilon(dtype), part
    # Rounding may break a near tie the other way, so each token need only be as good as float32's best.
    chosen = logits[np.arange(len(answer)), answer]
    assert answer and chosen == pytest.approx(logits.max(axis=-1), rel=2 * LOSS_EPSILONS * epsilon(dtype))


@pytest.mark.parametrize(
    "settings",
    [
        {"train_type": "dora", "lora_dropout": 0.1, "quantization_bits": 8},
        {"train_type": "full", "algorithm": "dpo"},
    ],
    ids=["quantized dora", "full dpo"],
)
def test_a_run(tiny, dtype, settings):
    answers = {"chosen": "a blue dog", "rejected": "red"} if "algorithm" in settings else {"answer": "a blue dog"}
    rows = [{"image": picture(56, 84, seed), "question": "What is it?", **answers} for seed in range(4)]

    def curves(dtype):
        train(tiny("qwen2_vl"), rows[:2], val_data=rows[2:], iters=2, dtype=dtype, output_path=dtype, **settings)
        return {key: [line[key] for line in metrics(dtype, key)] for key in ("loss", "grad_norm", "val_loss")}

    with cpu_branches():
        expected = curves("float32")
    for key, curve in curves(dtype).items():
        assert relative_error(curve, expected[key]) < GRADIENT_EPSILONS * epsilon(dtype), key
