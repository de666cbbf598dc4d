"""Quantization-aware training: its gradient, and that what is trained, what is loaded and what is exported are one."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from support.colours import shade_rows
from support.consumers import IMAGE_ROW, mlx_vlm_loss, our_loss, row_for_mlx_vlm, trained, transformers_loss
from support.editing import assert_refused, copied, edit_json, edit_tensors
from support.mlx_vlm_oracle import convert
from support.ours import (
    adapter,
    assert_close,
    frozen_batch,
    loss_and_gradients,
    losses,
    metrics,
    train,
    tuned,
    write_rows,
)
from support.rows import held_out_rows, picture, ragged_rows
from support.tiny import quick_for

from mlx_vlmtrain import Callback, Collator, TrainConfig, Trainer, export_adapter, load
from mlx_vlmtrain.adapters import fusing, qat
from mlx_vlmtrain.adapters.adapter_file import find_adapter
from mlx_vlmtrain.adapters.lora import DoRALinear, ExpertLoRA, LoRALinear
from mlx_vlmtrain.adapters.qat import FakeQuantizer, QatRecipe
from mlx_vlmtrain.adapters.tuning import scaled_adapters, set_tensors, trained_tensors
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.models.feature_store import open_store
from mlx_vlmtrain.models.layers.basic import Embedding, Linear, Parts
from mlx_vlmtrain.models.layers.experts import ExpertLinear
from mlx_vlmtrain.training.parameters import TrainedParameters

ROWS, HELD_OUT = ragged_rows()[:2], held_out_rows()
PAIRS = [{"image": picture(56, 56, n), "question": "What?", "chosen": "a dog", "rejected": "a cat"} for n in range(2)]
QAT = {"qat": True, "iters": 2, "learning_rate": 1e-2, "metric_for_best_model": "loss"}


def in_bfloat16(folder):
    """As models are published. A CPU still computes in float32, so the export's own rounding shows."""
    folder = copied(folder)
    edit_tensors(folder / "model.safetensors", lambda own: {name: x.astype(mx.bfloat16) for name, x in own.items()})
    edit_json(folder / "config.json", torch_dtype="bfloat16")
    return folder


def rounded(weight, bits):
    """States the export's quantizer apart from the product, with the straight-through gradient."""
    packed, scales, biases = mx.quantize(mx.array(weight.detach().numpy()).astype(mx.bfloat16), 64, bits)
    values = mx.dequantize(packed, scales.astype(mx.float32), biases.astype(mx.float32), 64, bits)
    return weight + (torch.tensor(np.array(values)) - weight).detach()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["lora", "dora", "lora-dropout", "dora-dropout", "experts", "full", "table"])
def test_the_gradient_is_pytorchs_straight_through_one(kind, bits):
    random = np.random.default_rng(0)

    def drawn(*shape):
        return mx.array(random.normal(0, 0.1, shape).astype(np.float32))

    x, cotangent, routes = drawn(6, 128), drawn(6, 128), np.array([0, 0, 1, 2, 2, 2])
    mask = 2 * (random.random((6, 128)) < 0.5).astype(np.float32)
    others = {"experts": ExpertLinear(3, 128, 128, 1), "table": Embedding(128, 128)}
    layer = linear = others.get(kind, Linear(128, 128, bias=True))
    linear.update({name: drawn(*value.shape) for name, value in linear.parameters().items()})
    if wrapper := {"lora": LoRALinear, "dora": DoRALinear, "experts": ExpertLoRA}.get(kind.split("-")[0]):
        layer = wrapper(linear.freeze(), 4, 2.0, mx.random.key(0))
        layer.lora_b = drawn(*layer.lora_b.shape)
        layer.dropout = (lambda x, _: x * mx.array(mask)) if "dropout" in kind else None
    linear.fake_quantizer = FakeQuantizer(layer, QatRecipe(bits, dtype="bfloat16"), True, mx.float32)

    def loss(tensors):
        x = tensors.pop("x")
        layer.update(tensors)
        y = layer(x, mx.array(routes)) if kind == "experts" else layer(x)
        return ((y + layer.lookup(mx.array(routes)) if kind == "table" else y) * cotangent).sum()

    tensors = {name: own for name, own in layer.trainable_parameters().items() if name != "linear"} | {"x": x}
    theirs = {name: torch.tensor(np.array(own), requires_grad=True) for name, own in (linear | tensors).items()}
    value, gradients = mx.value_and_grad(loss)(tensors)

    merged = base = theirs["weight"]
    if wrapper:
        a, b = theirs["lora_a"], theirs["lora_b"]
        merged = base + 2 * (b @ a if kind == "experts" else (a @ b).T)
    if wrapper is DoRALinear:
        merged = merged * (theirs["m"] / merged.norm(dim=1).detach())[:, None]
    weight, x = rounded(merged, bits), theirs["x"]
    y = torch.einsum("ri,roi->ro", x, weight[routes]) if kind == "experts" else x @ weight.T + theirs.get("bias", 0)
    y = y + weight[routes] if kind == "table" else y
    y = y + (x * torch.tensor(mask) - x) @ (merged - base).T if "dropout" in kind else y
    expected = (y * torch.tensor(np.array(cotangent))).sum()
    expected.backward()
    assert value.item() == pytest.approx(expected.item(), abs=1e-4)
    assert_close({name: np.array(own) for name, own in gradients.items()}, {n: theirs[n].grad.numpy() for n in tensors})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_trainers_kept_weights_give_the_gradient_of_a_users_own_loop(on_cpu, tiny, checkpointing):
    model = tuned(tiny("llava"), qat=True, target_modules=["all-linear", "lm_head"])
    batch = Collator(model, cache=False)(ROWS)
    _, expected = loss_and_gradients(model, batch)
    model.network.set_gradient_checkpointing(checkpointing)
    parameters = TrainedParameters(Parts(network=model.network))
    stacks = parameters.stacked(parameters.tensors())
    _, found = parameters.value_and_grad(lambda: model.target_losses(batch).mean(), stacks, mx.float32)
    assert_close({n.removeprefix("network."): np.array(x) for n, x in parameters.unstacked(found).items()}, expected)


def assert_export_has_the_validation_loss(base, held_out=HELD_OUT, **settings):
    train(base, ROWS, val_data=held_out, **QAT | settings)
    result, expected = export_adapter("run", "mlx", "mlx"), metrics("run", "val_loss")[-1]["val_loss"]
    assert losses(load("mlx"), held_out).mean() == pytest.approx(expected, abs=1e-3)
    assert losses(load(adapter_path="run"), held_out).mean() == pytest.approx(expected, abs=1e-4)
    assert not result.warnings
    quantization = json.loads(Path("mlx/config.json").read_text())["quantization"]
    assert quantization == {"group_size": 64, "bits": settings.get("qat_bits", 4), "mode": "affine"}
    return expected


@pytest.mark.parametrize("family", quick_for("qwen2_vl"))
def test_the_export_has_the_runs_validation_loss_here_and_in_mlx_vlm(tiny, family):
    base, item = tiny(family), HELD_OUT[row_for_mlx_vlm(family) is IMAGE_ROW]
    expected = assert_export_has_the_validation_loss(base, [item])
    assert mlx_vlm_loss("mlx", base, item) == pytest.approx(expected, abs=1e-3)
    card = Path("mlx/README.md").read_text()
    assert "MLX affine, 4 bits, groups of 64" in card and "exactly as it was in training" in card


@pytest.mark.parametrize("family", quick_for("qwen3_5"))
def test_a_bfloat16_export_has_it_too(on_cpu, tiny, family):
    assert_export_has_the_validation_loss(in_bfloat16(tiny(family)))


@pytest.mark.first_case
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_vl", {"train_type": "dora", "lora_dropout": 0.1, "num_layers": 1, "fast": True}),
        ("qwen2_vl", {"qat_bits": 8}),
        ("qwen2_vl", {"quantization_bits": 4}),
        ("qwen2_vl", {"quantization_bits": 8}),
        ("qwen2_vl", {"train_vision": True}),
        ("llava", {"target_modules": ["q_proj", "lm_head"]}),
        ("paddleocr_vl", {"train_vision": True}),
        ("qwen3_5_moe", {"target_modules": ["experts"]}),
    ],
    ids=str,
)
def test_it_has_however_the_run_tunes(on_cpu, tiny, family, settings):
    assert_export_has_the_validation_loss(in_bfloat16(tiny(family)), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"train_type": "full"}, {"train_projector": True}], ids=str)
def test_so_has_that_of_whole_layers(tiny, settings):
    assert_export_has_the_validation_loss(tiny("qwen2_vl"), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_so_has_that_of_a_quantized_conversion(tiny, bits):
    assert_export_has_the_validation_loss(convert(tiny("qwen3_5_moe"), "base", bits=bits))


@pytest.mark.slow
def test_so_has_that_of_a_written_probe(tiny):
    rows = [{"image": picture(56, 56, n), "question": "What?", "answer": ("dog", "cat")[n % 2]} for n in range(14)]
    train(tiny("qwen2_vl"), rows[:12], val_data=rows[12:], probe=True, **QAT)
    export_adapter("run", "mlx", "mlx")
    expected = metrics("run", "val_loss")[-1]["val_loss"]
    assert losses(load("mlx"), rows[12:]).mean() == pytest.approx(expected, abs=1e-3)


def test_float_exports_hold_the_quantized_values_and_the_rest_are_refused(tiny):
    model = trained(tiny("qwen2_vl"), qat=True)
    assert "rounded to float32" in export_adapter("adapter", "hf", "hf").remark
    assert transformers_loss("hf") == our_loss(model)
    assert export_adapter("adapter", "gguf", "gguf").logit_difference < 1e-3
    for format, options, words in [
        ("gguf", {"quantization_bits": 4}, ["GGUF's own Q4_0", "--format mlx"]),
        ("gguf", {"quantization_bits": 8}, ["GGUF's own Q8_0"]),
        ("mlx", {"quantization_bits": 8}, ["for 4 bits", "--qat-bits"]),
        ("mlx", {"dtype": "float16"}, ["rounded to float32"]),
        ("peft", {}, ["PEFT would add it to float weights"]),
    ]:
        assert_refused(lambda f=format, o=options: export_adapter("adapter", f, "refused", **o), "--qat", *words)
    assert not Path("refused").exists()


def test_the_adapter_records_the_recipe_in_a_version_that_older_releases_refuse(tiny):
    trained(in_bfloat16(tiny("qwen2_vl")), qat=True, qat_bits=8)
    record = find_adapter("adapter").config["mlx_vlmtrain"]
    assert record["format_version"] == 2
    assert record["qat"] == {"bits": 8, "group_size": 64, "mode": "affine", "dtype": "bfloat16", "base_bits": None}
    edit_json("adapter/adapter_config.json", "mlx_vlmtrain", qat=record["qat"] | {"group_size": 32})
    assert_refused(lambda: load(adapter_path="adapter"), "adapter_config.json", "qat recipe")


def test_settings_that_it_cannot_honour_are_refused(tiny):
    def build(model, rows=ROWS, **settings):
        return Trainer(model, rows, TrainConfig(val_fraction=0, **settings))

    base = tiny("qwen2_vl")
    assert_refused(lambda: build(base, qat_bits=8), "--qat-bits", "is off")
    assert_refused(lambda: build(base, PAIRS, qat=True, algorithm="reward"), "--qat", "reward model")
    trained(base, qat=True, qat_bits=8)
    assert_refused(lambda: build(base, adapter_path="adapter", qat=True, qat_bits=4), "--qat-bits", "has 8")
    assert_refused(lambda: build(base, PAIRS, adapter_path="adapter", algorithm="reward"), "--qat", "reward model")
    for settings in ({}, {"qat": True}, {"qat_bits": 8}):
        assert build(base, adapter_path="adapter", **settings)._run.spec.tuning.qat.bits == 8
    trained(base)
    assert build(base, adapter_path="adapter", qat=True)._run.spec.tuning.qat.bits == 4
    model, too_wide = loaded_of(load(base)), QatRecipe(4, group_size=4096, dtype="float32")
    assert_refused(lambda: qat.apply_qat(model.engine.network, model.spec.pretrained.family, too_wide), "nothing to")


def test_an_adapter_is_refused_on_a_base_that_is_rounded_otherwise(tiny):
    base = tiny("qwen2_vl")
    trained(base, qat=True)
    export_adapter("adapter", "mlx", "converted")
    for attempt in (
        lambda: load(adapter_path="adapter", quantization_bits=4),
        lambda: load("converted", "adapter"),
        lambda: Trainer(base, ROWS, {"adapter_path": "adapter", "quantization_bits": 4}),
    ):
        assert_refused(attempt, "--qat on a base that was unquantized", "here the base is in 4 bits")
    trained("converted", qat=True)
    assert_refused(lambda: load(base, "adapter"), "was in 4 bits", "here the base is unquantized")
    assert load(base, "adapter", quantization_bits=4).adapter_path


@pytest.mark.parametrize(("base_bits", "bits"), [(4, 4), (8, 4), (8, 8)])
def test_a_4_bit_base_is_warned_of_before_training(tiny, base_bits, bits):
    settings = {"qat": True, "qat_bits": bits, "quantization_bits": base_bits}
    warnings = Trainer(tiny("qwen2_vl"), ROWS, settings, val_data=HELD_OUT).check().warnings
    assert any("learns little" in warning for warning in warnings) == (base_bits == 4)


def test_the_rounding_does_not_pass_for_a_tuning_in_the_exports_check(on_cpu, tiny):
    model = load(tiny("qwen2_vl"))
    model.add_adapters({"qat": True})
    model.save_adapter("adapter")
    assert "Check that it was trained" in export_adapter("adapter", "mlx", "mlx").warnings[0]


def test_an_edit_in_place_reaches_the_answers(tiny):
    model, untrained = tuned(tiny("qwen2_vl"), qat=True), load(tiny("qwen2_vl"))
    untrained.add_adapters({"qat": True})
    tensors = trained_tensors(model.network)

    def confidence(own):
        return own.predict(HELD_OUT[:1], max_tokens=3)[0]["confidence"]

    assert confidence(model) != confidence(untrained)
    for tensor in tensors.values():
        tensor *= 0
    assert confidence(model) == confidence(untrained)


def test_the_base_stays_plain_and_the_digest_and_frozen_prefixes_follow_the_recipe(on_cpu, tiny):
    base = in_bfloat16(tiny("qwen3_5"))
    plain, aware = (load(base) for _ in range(2))
    expected = losses(plain, ROWS)
    plain.add_adapters()
    aware.add_adapters({"qat": True})
    quantized = losses(aware, ROWS)
    assert np.abs(quantized - expected).max() > 0.01
    with loaded_of(aware).untuned():
        np.testing.assert_array_equal(losses(aware, ROWS), expected)
    np.testing.assert_array_equal(losses(aware, ROWS), quantized)
    assert loaded_of(plain).digest() != loaded_of(aware).digest()
    for model, whole in ((plain, expected), (aware, quantized)):  # the second must not find the first's prefixes
        loaded_of(model).engine = loaded_of(model).engine.for_training(open_store(TrainConfig()), 10**9)
        np.testing.assert_allclose(model.target_losses(frozen_batch(model, ROWS)), whole, atol=1e-4)


def test_weights_are_quantized_once_for_each_update_and_never_for_a_token(tiny, monkeypatch):
    calls, exported_weight = [], qat.exported_weight
    monkeypatch.setattr(
        qat, "exported_weight", lambda layer, *rest: calls.append(layer) or exported_weight(layer, *rest)
    )
    trainer = Trainer(tiny("qwen2_vl"), ROWS, QAT | {"report_rows": 0, "steps_per_eval": 1}, val_data=HELD_OUT)
    watched = loaded_of(trainer.model).engine.network.decoder.layers[0].mlp.up_proj
    trainer.train()
    trainer.model.generate("How many are there?", max_tokens=6)
    assert sum(layer is watched for layer in calls) == 1 + 2


@pytest.mark.parametrize("is_aware", [True, False])
def test_no_kept_weight_outlives_its_tensors_or_its_scale(tiny, is_aware):
    model = tuned(tiny("qwen2_vl"), qat=is_aware)
    network, engine = model.network, loaded_of(model).engine
    batch = Collator(model, cache=False)(ROWS)

    def assert_current():
        (output,) = engine.infer([batch.packing])
        kept = np.array(output.losses)
        fresh, _ = nn.value_and_grad(network, lambda: model.target_losses(batch).mean())()
        assert kept.mean() == pytest.approx(fresh.item(), abs=1e-4)
        return np.array(next(engine.infer([batch.packing])).losses).mean()

    seen = [assert_current()]
    set_tensors(network, {name: 2 * x for name, x in trained_tensors(network).items()})
    seen.append(assert_current())
    with scaled_adapters(network, 0.5):
        seen.append(assert_current())
    layer = network.decoder.layers[0].mlp.up_proj
    seen.append(assert_current())
    dict.__setitem__(layer, "lora_b", 9 * layer.lora_b)  # as a compiled step replaces it
    seen.append(assert_current())
    assert np.abs(np.diff(seen)).min() > 1e-3


def test_a_resumed_run_equals_an_uninterrupted_one(on_cpu, tiny):
    class Stop(Callback):
        def on_save(self, checkpoint):
            raise KeyboardInterrupt

    settings = QAT | {"iters": 3, "steps_per_save": 1, "batch_size": 1}
    train(tiny("qwen2_vl"), ROWS, output_path="whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(tiny("qwen2_vl"), ROWS, callbacks=[Stop()], **settings)
    assert_refused(lambda: train(tiny("qwen2_vl"), ROWS, **settings | {"qat": False}), "--qat (True against False)")
    train(tiny("qwen2_vl"), ROWS, **settings)
    np.testing.assert_equal(adapter("run"), adapter("whole"))


def test_the_gpus_branches_in_bfloat16_train_what_is_exported(tiny, use_gpu_branch):
    use_gpu_branch()
    train(in_bfloat16(tiny("qwen2_vl")), ROWS, train_projector=True, **QAT)
    assert export_adapter("run", "mlx", "mlx").logit_difference < 0.2
    weight = "decoder.layers.0.mlp.up_proj"
    ours, theirs = (fusing.layers(model.network)[weight] for model in (load(adapter_path="run"), load("mlx")))
    for trained_with, written in zip(qat.quantizer_of(ours).exported(ours)[:3], theirs.stored()):
        assert trained_with.dtype == written.dtype and mx.array_equal(trained_with, written)


@pytest.mark.slow
def test_auto_and_the_next_round_keep_the_recipe(tiny):
    settings = {"auto": True, "qat": True, "qat_bits": 8, "iters": 40, "max_minutes": 600, "learning_rate": 1e-4}
    train(tiny("qwen2_vl"), write_rows(shade_rows(range(24))), val_fraction=0.2, **settings)
    write_rows(shade_rows(range(28)))
    trainer = Trainer.update("run")
    trainer.train()
    later = trainer.output_path
    assert json.loads(Path("run/run.json").read_text())["auto"]["trials"] and later != Path("run")
    assert find_adapter("run").qat == find_adapter(later).qat == QatRecipe(8, dtype="float32")


@pytest.mark.slow
def test_rollouts_are_sampled_from_the_model_that_trains(tiny):
    def length(prompts, completions, **columns):
        return [float(len(str(own))) for own in completions]

    settings = {"algorithm": "grpo", "beta": 0.1, "group_size": 3, "max_completion_length": 4, "iters": 2}
    train(tiny("qwen2_vl"), ROWS, qat=True, learning_rate=1e-2, reward_functions=[length], **settings)
    first, second = (line["kl"] for line in metrics("run", "kl"))
    assert first == pytest.approx(0, abs=1e-6) and second > 1e-4
