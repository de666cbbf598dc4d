"""What a GPU would be asked to do, by the benchmark's counter."""

import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.ours import tuned
from support.rows import picture, row

from mlx_vlmtrain import Collator
from mlx_vlmtrain.kernels import device
from mlx_vlmtrain.models.layers.stream import Stream, joined

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="the counter needs a C++ compiler")


@pytest.fixture
def launches(monkeypatch):
    """`launches(function)` counts those of what it returns."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from benchmarks.launch_counter import counting

    def count(function):
        with counting() as counter:
            mx.eval(function())
        return counter.totals["launches"]

    return count


def test_the_counter_knows_views_from_copies(launches):
    x = mx.array(np.ones((4, 6), np.float32))
    assert launches(lambda: mx.split(x.reshape(2, 12).T, 2)) == 0
    assert launches(lambda: x.T.flatten()) == 1
    assert launches(lambda: mx.concatenate([x, x, x])) == 3
    assert launches(lambda: mx.fast.rms_norm(mx.fast.rms_norm(x, None, 1e-5), None, 1e-5)) == 2


def test_a_compiled_function_of_untraced_inputs_is_fused_under_a_gradient(launches):
    x, function = mx.array([1.0, 2.0]), device.compiled(lambda x: x.exp().sin().cos())

    def value(fix):
        return mx.vjp(lambda x: function(function(fix(x))), [x], [x])[0]

    assert launches(lambda: value(device.untraced)) == 2
    assert launches(lambda: value(mx.stop_gradient)) == 6


def test_launches_do_not_grow_with_rows(tiny, launches):
    model = tuned(tiny("qwen2_vl"))
    rows = [row([picture(56 + 28 * (index % 3), 56, index), "What is it?"], "a blue dog") for index in range(16)]
    few, many = (Collator(model)(rows[:count]) for count in (4, 16))
    mx.eval(few.image_features, many.image_features, model.network.parameters())
    gradients = nn.value_and_grad(model.network, lambda batch: model.target_losses(batch).sum())
    assert launches(lambda: gradients(many)) == launches(lambda: gradients(few))


def test_a_layers_launches_do_not_grow_with_kv_caches(launches):
    def in_a_later_layer(rows):
        x = mx.zeros((30 * rows, 2, 8))
        kv_caches = [
            joined(dict.fromkeys((0, 1), (mx.zeros((100 + 2 * index, 2, 8)),) * 2), (0, 1)) for index in range(rows)
        ]
        stream = Stream(range(0, len(x) + 1, 30), [None] * rows, np.arange(len(x)), kv_caches)
        launches(lambda: stream.attend(0, x, x, x, outputs_only=False))
        return launches(lambda: mx.grad(lambda x: stream.attend(1, x, x, x, outputs_only=False).sum())(x))

    assert in_a_later_layer(16) == in_a_later_layer(4)
