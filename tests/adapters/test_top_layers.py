"""--num-layers tunes the top of the decoder, with no backward pass below it."""

import numpy as np
import pytest
from support.oracle import Oracle
from support.ours import adapter, assert_close, loss_and_gradients, losses, train, tuned
from support.peft_oracle import mirror
from support.rows import ragged_rows

from mlx_vlmtrain import Collator, InputError, TrainConfig, Trainer, load
from mlx_vlmtrain.models.layers.decoder import DecoderLayer


def test_the_top_layers_gradients_are_pefts(on_cpu, tiny):
    model, oracle = tuned(tiny("qwen2_vl"), num_layers=1), Oracle(tiny("qwen2_vl"))
    their_gradients = mirror(model, oracle)
    oracle.loss(ragged_rows()).backward()
    _, gradients = loss_and_gradients(model, Collator(model)(ragged_rows()))
    assert {name.split(".")[2] for name in gradients} == {str(len(model.network.decoder.layers) - 1)}
    assert_close(gradients, their_gradients())


@pytest.mark.parametrize("num_layers", [1, None])
def test_gradient_checkpointing_stops_at_the_lowest_tuned_layer(tiny, monkeypatch, num_layers):
    model, calls, call = tuned(tiny("qwen2_vl"), num_layers=num_layers), [], DecoderLayer.__call__
    monkeypatch.setattr(DecoderLayer, "__call__", lambda self, x, step: calls.append(step.index) or call(self, x, step))
    model.network.set_gradient_checkpointing(True)
    model.network.train()
    loss_and_gradients(model, Collator(model)(ragged_rows()[:2]))
    layers = list(range(len(model.network.decoder.layers)))
    assert calls == layers + layers[::-1][:num_layers]


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_it_saves_loads_and_trains_on(tiny, kind):
    rows = ragged_rows()[:2]
    first = train(tiny("qwen2_vl"), rows, iters=2, num_layers=1, train_type=kind, learning_rate=1e-3)
    np.testing.assert_allclose(losses(load(adapter_path="run"), rows), losses(first.model, rows), atol=1e-5)
    second = train(None, rows, iters=1, num_layers=1, adapter_path="run", output_path="next")
    assert second.check().trainable_parameters == first.check().trainable_parameters
    before, after = adapter("run"), adapter("next")
    moved = [name for name in before if not np.array_equal(before[name], after[name])]
    assert moved and all(f".layers.{len(first.model.network.decoder.layers) - 1}." in name for name in moved)


def test_minus_one_is_every_layer_as_in_mlx_lm(tiny):
    configs = TrainConfig(num_layers=-1), TrainConfig()
    every, default = (Trainer(tiny("qwen2_vl"), ragged_rows(), config).check() for config in configs)
    assert every.trainable_parameters == default.trainable_parameters


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_layers": 0}, "no layer"),
        ({"num_layers": 99}, "num_layers is 99"),
        ({"num_layers": 1, "target_modules": ["layers.0.*"]}, "num_layers.* top 1"),
        ({"num_layers": 1, "adapter_path": "start"}, "decoder.layers.0"),
    ],
)
def test_what_cannot_be_meant_is_refused(tiny, settings, message):
    tuned(tiny("qwen2_vl")).save_adapter("start")
    with pytest.raises(InputError, match=message):
        Trainer(tiny("qwen2_vl"), ragged_rows(), TrainConfig(**settings))
