"""float16 models whose numbers pass 65504: they train and answer, or the user is told what to pass."""

import math
from pathlib import Path

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.editing import copied, edit_json, edit_tensors
from support.ours import losses, metrics, train, tuned, write_rows
from support.rows import ragged_rows

from mlx_vlmtrain import TrainingError, evaluate, export_adapter, load, lora
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.loader import build_lazy, describe
from mlx_vlmtrain.models.layers import basic
from mlx_vlmtrain.training import learner

pytestmark = pytest.mark.gpu_only

TEXT, PICTURED = ragged_rows()[:2]
TOWER_OVERFLOWS = {"visual.blocks.0.mlp.fc1.weight": 1e3, "visual.blocks.0.mlp.fc2.weight": 1e3}


def float16_model(folder, factors):
    def scaled(tensors):
        assert factors.keys() <= tensors.keys()
        return {name: (tensor * factors.get(name, 1)).astype(mx.float16) for name, tensor in tensors.items()}

    folder = copied(folder)
    edit_tensors(folder / "model.safetensors", scaled)
    edit_json(folder / "config.json", torch_dtype="float16")
    return folder


@pytest.mark.parametrize("name", basic._ACTIVATIONS)
def test_activations_and_their_gradients_survive_large_inputs(name):
    x = mx.array([-65504, -40000, -300, -100, -3, 0, 3, 100, 300, 40000, 65504], mx.float16)
    found, expected = (
        mx.vjp(basic.activation(name), [x.astype(dtype)], [mx.full(x.shape, 300, dtype)])
        for dtype in (mx.float16, mx.float32)
    )
    for (ours,), (wide,) in zip(found, expected):
        assert ours.dtype == mx.float16 and mx.allclose(ours, wide, rtol=mx.finfo(mx.float16).eps, atol=1e-6)


def test_an_overflowing_model_is_told_what_to_pass_and_then_trains(tiny, capsys):
    model = float16_model(tiny("qwen2_vl"), TOWER_OVERFLOWS)
    flags = ["--model", str(model), "--data", write_rows([PICTURED]), "--iters", "20", "--cache-dir", "cache"]
    assert run_command(lora.command, [*flags, "--output-path", "run"]) == 1
    said = capsys.readouterr().err
    assert said.index("--dtype bfloat16") < said.index("Update 2 was skipped")
    assert "--dtype bfloat16" in said[said.index("Error:") :]
    assert not list(Path("cache").rglob("*.safetensors"))

    train(model, [PICTURED], iters=2, dtype="bfloat16", overwrite=True)
    assert not metrics("run", "skipped_rows")
    served = load(adapter_path="run")
    assert math.isfinite(losses(served, [PICTURED]).sum())
    assert served.generate("What is this?", PICTURED["images"], max_tokens=4).strip("!")


def test_validation_that_overflows_alone_gets_the_advice_too(tiny, capsys):
    train(float16_model(tiny("qwen2_vl"), TOWER_OVERFLOWS), [TEXT], val_data=[PICTURED], iters=1)
    assert "The validation loss is not finite. The model computes in float16" in capsys.readouterr().err


def test_evaluate_takes_the_dtype_that_the_advice_names(tiny, capsys):
    tuned(float16_model(tiny("qwen2_vl"), TOWER_OVERFLOWS)).save_adapter("adapter")
    flags = ["--adapter-path", "adapter", "--data", write_rows([PICTURED]), "--max-tokens", "1"]
    assert run_command(evaluate.command, [*flags, "--dtype", "bfloat16"]) == 0
    assert "nan" not in capsys.readouterr().out


def test_a_few_skipped_updates_are_counted_and_many_fail_the_run(tiny):
    model = float16_model(tiny("qwen2_vl"), TOWER_OVERFLOWS)
    result = train(model, [PICTURED, TEXT, TEXT], batch_size=1, epochs=1).train()
    assert result.finished and result.skipped == 1 and "with 1 update skipped" in str(result)
    with pytest.raises(TrainingError, match=r'2 of the first 4 updates .* dtype="bfloat16"'):
        train(model, [PICTURED, TEXT], batch_size=1, epochs=2, overwrite=True)
    with pytest.raises(TrainingError, match=r"5 of the first (9|10) updates"):
        train(model, [PICTURED, TEXT], batch_size=1, epochs=500, overwrite=True)


def test_a_gradient_that_overflows_alone_is_taken_again_at_a_smaller_scale(tiny, monkeypatch):
    outliers = {"model.layers.0.mlp.up_proj.weight": 3e3, "model.layers.0.mlp.down_proj.weight": 1 / 3e3}
    model, rows = float16_model(tiny("qwen2_vl"), outliers), [TEXT] * 64
    for dtype in ("float32", "float16"):
        train(model, rows, iters=1, batch_size=64, dtype=dtype, output_path=dtype)
    (wide,), (narrow,) = metrics("float32"), metrics("float16")
    assert narrow["grad_norm"] == pytest.approx(wide["grad_norm"], rel=16 * mx.finfo(mx.float16).eps)

    monkeypatch.setattr(learner, "FLOAT16_LOSS_SCALE", 1)
    with pytest.raises(TrainingError, match="not finite"):
        train(model, rows, iters=1, batch_size=64)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_log_stays_in_float32(tiny, dtype):
    def decays(tensors):
        return [tensor for name, tensor in sorted(dict(tensors).items()) if name.endswith("A_log")]

    folder = tiny("qwen3_5")
    stored = decays(mx.load(str(folder / "model.safetensors")))
    model = load(folder, dtype=dtype)
    model.add_adapters()
    model.save_adapter("adapter")
    export_adapter("adapter", "mlx", "out")
    for tensors in (tree_flatten(model.network.parameters()), mx.load("out/model.safetensors")):
        assert [tensor.tolist() for tensor in decays(tensors)] == [tensor.tolist() for tensor in stored] != []
    planned = tree_flatten(build_lazy(describe(folder, dtype=dtype)).parameters())
    assert {tensor.dtype for tensor in decays(planned)} == {mx.float32}
