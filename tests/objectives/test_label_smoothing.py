"""Label smoothing, which is the default for classes."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.colours import colour_rows
from support.ours import losses, metrics, train
from support.rows import picture, row

from mlx_vlmtrain import Trainer, load
from mlx_vlmtrain.objectives.sft import smoothed_cross_entropy


@pytest.mark.each_device
@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-6), (mx.float16, 2e-3), (mx.bfloat16, 1e-2)])
def test_the_gradient_is_torchs_and_the_value_is_the_plain_cross_entropy(dtype, tolerance):
    # Their sum is more than float16 holds.
    logits, labels = mx.array(np.random.default_rng(0).normal(size=(3, 5000)) + 20, dtype), [4, 0, 99]
    value, gradient = mx.value_and_grad(lambda x: smoothed_cross_entropy(x, mx.array(labels), mx.full(3, 0.2)).sum())(
        logits
    )
    theirs = torch.tensor(np.array(logits.astype(mx.float32)), requires_grad=True)
    torch.nn.functional.cross_entropy(theirs, torch.tensor(labels), reduction="sum", label_smoothing=0.2).backward()
    plain = torch.nn.functional.cross_entropy(theirs, torch.tensor(labels), reduction="sum")
    assert value.item() == pytest.approx(plain.item(), rel=tolerance)
    np.testing.assert_allclose(np.array(gradient.astype(mx.float32)), theirs.grad, rtol=10 * tolerance, atol=1e-5)


def test_a_long_answer_and_a_short_one_end_as_likely(tiny):
    rows = [row([picture(56, 56, 0), "Colour?"], "red"), row([picture(56, 56, 1), "What?"], "a red dog and a blue dog")]
    settings = {"train_type": "full", "iters": 150, "learning_rate": 1e-2, "label_smoothing": 0.2}
    model = train(tiny("qwen2_vl"), rows, **settings).model
    assert [np.exp(-losses(model, [own]).sum()) for own in rows] == pytest.approx([0.81, 0.82], abs=0.02)
    assert metrics("run")[0]["loss"] == pytest.approx(losses(load(tiny("qwen2_vl")), rows).mean(), abs=1e-4)


def test_only_classes_get_it_by_default(tiny):
    def used(rows, **settings):
        return Trainer(tiny("qwen2_vl"), rows, {"val_fraction": 0, **settings}).config.label_smoothing

    classes, texts = colour_rows(range(8)), [row([picture(56, 56, n), "Count?"], str(n)) for n in range(8)]
    assert (used(classes), used(classes, label_smoothing=0), used(texts)) == (0.05, 0, 0)
    assert used(classes, algorithm="grpo", max_completion_length=2) is None
