"""The prediction and the limit against MLX's measured peak, on a tiny model whose logits outweigh all else."""

import gc
import math
import re

import mlx.core as mx
import pytest
from support.editing import assert_refused, copied, edit_json, edit_tensors
from support.ours import train
from support.rows import picture

from mlx_vlmtrain import InputError, TrainConfig, Trainer
from mlx_vlmtrain.kernels import cross_entropy, device, quantized
from mlx_vlmtrain.memory import footprint

VOCABULARY, CHUNK = 8_000, 32  # a small chunk makes a long answer cheap
SHORT, LONG = 3, 4 * CHUNK  # words


def with_vocabulary(source, folder, size):
    def widened(tensors):
        names = (name for name in tensors if name.endswith(("embed_tokens.weight", "lm_head.weight")))
        return tensors | {name: mx.pad(tensors[name], [(0, size - len(tensors[name])), (0, 0)]) for name in names}

    folder = copied(source, folder)
    edit_json(folder / "config.json", vocab_size=size)
    edit_tensors(folder / "model.safetensors", widened)
    return folder


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return with_vocabulary(tiny("qwen2_vl"), tmp_path_factory.mktemp("wide") / "model", VOCABULARY)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (cross_entropy, footprint):
        monkeypatch.setattr(module, "CHUNK_TOKENS", CHUNK)


def rows(words, algorithm="sft"):
    answers = {"chosen": " dog", "rejected": " cat"} if algorithm == "dpo" else {"answer": " dog"}
    answers = {column: "a" + word * (words - 1) for column, word in answers.items()}
    return [{"image": picture(56, 56, seed), "question": "What is it?", **answers} for seed in range(2)]


def least_limit(model, data, val_data, **settings):
    with pytest.raises(InputError) as refusal:
        Trainer(model, data, TrainConfig(max_memory_gb=1e-6, include_trained=True, **settings), val_data=val_data)
    return float(re.search(r"max_memory_gb=([\d.]+)", str(refusal.value))[1])


def predicted_and_peak(model, data, val_data, **settings):
    gc.collect()
    others = mx.get_active_memory()  # what earlier tests still hold
    summary = train(model, data, val_data=val_data, iters=1, include_trained=True, **settings).check()
    return summary, (mx.get_peak_memory() - others) / device.GB


@pytest.mark.parametrize("tight", [False, True], ids=["ample", "tight"])
@pytest.mark.parametrize(
    ("words", "settings"),
    [(SHORT, {}), (LONG, {}), (LONG, {"algorithm": "dpo"}), (LONG, {"train_type": "full"})],
    ids=["short", "long", "dpo", "full"],
)
def test_the_peak_is_as_predicted_and_within_the_limit(on_cpu, model, words, settings, tight):
    data = rows(words, settings.get("algorithm"))
    limit = least_limit(model, data, data[:1], **settings) if tight else None
    summary, peak = predicted_and_peak(model, data, data[:1], max_memory_gb=limit, **settings)
    assert (summary.recompute_layers, summary.micro_batches) == ((True, 2) if tight else (False, 1))
    assert 0.7 * summary.peak_memory_gb < peak <= summary.peak_memory_gb <= (limit or math.inf)


@pytest.mark.parametrize("settings", [{}, {"lmbda": 1, "beta": 0.5}], ids=["stored", "on-policy"])
def test_the_peak_of_distillation_is_as_predicted(on_cpu, model, settings):
    settings |= {"algorithm": "distill", "teacher": model, "max_completion_length": 2 * CHUNK}
    summary, peak = predicted_and_peak(model, rows(LONG), rows(SHORT), **settings)
    # A sampled update is planned as if no array of a chunk were freed before its end, as on Metal. A CPU frees half.
    assert (0.5 if "lmbda" in settings else 0.7) * summary.peak_memory_gb < peak <= summary.peak_memory_gb


def test_validation_keeps_to_the_limit_where_its_answers_are_the_longer(on_cpu, model):
    limit = least_limit(model, rows(SHORT), rows(LONG))
    _, peak = predicted_and_peak(model, rows(SHORT), rows(LONG), max_memory_gb=limit)
    assert 0.7 * limit < peak <= limit


def test_a_long_recurrence_is_predicted(on_cpu, tiny):
    """Taken whole, the gated delta rule's backward pass on a CPU would grow with the square of the length."""
    data = [{"question": "a dog " * 60 + ending, "answer": "a dog"} for ending in "?!"]
    summary, peak = predicted_and_peak(tiny("qwen3_5_moe"), data, None, val_fraction=0)
    assert 0.6 * summary.peak_memory_gb < peak <= summary.peak_memory_gb


@pytest.mark.first_case
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["all-linear", "lm_head"]},
        {},
        {"train_type": "dora", "target_modules": ["lm_head"]},
        {"quantization_bits": 8, "target_modules": ["lm_head"]},
        {"train_type": "full"},
        {"fast": True},
    ],
    ids=str,
)
def test_qats_copies_of_the_weights_are_predicted(on_cpu, tiny, monkeypatch, settings):
    """The embedding and the head outweigh all else, and are unpacked in many pieces, as a real model's are."""
    for module in (quantized, footprint):
        monkeypatch.setattr(module, "UNPACKED_VALUES", 2**16)
    model = with_vocabulary(tiny("qwen2_vl", tied=False), "model", 4 * VOCABULARY)
    edit_tensors(model / "model.safetensors", lambda own: {name: x.astype(mx.bfloat16) for name, x in own.items()})
    summary, peak = predicted_and_peak(model, rows(SHORT), rows(SHORT)[:1], qat=True, **settings)
    assert 0.6 * summary.peak_memory_gb < peak <= summary.peak_memory_gb


def test_metal_gets_a_fixed_reserve_that_a_toy_model_is_spared(monkeypatch):
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    assert [device.memory_reserve(weights) for weights in (10**6, 10**9, 10**11)] == [10**6, 3 * 10**8, 3 * 10**8]


def test_a_macs_memory_is_predicted_from_any_machine(on_cpu, tiny, monkeypatch):
    rows = [{"image": picture(140, 84), "question": "What?", "answer": "red"}]

    def trainer(**settings):
        return Trainer(tiny("qwen2_vl"), rows, TrainConfig(val_fraction=0, dtype="bfloat16", **settings))

    here, elsewhere = trainer(max_memory_gb=5), trainer(max_memory_gb=5, for_metal=True)
    predicted = elsewhere.check()
    assert elsewhere.output_path == here.output_path
    assert predicted.weights_gb < 0.6 * here.check().weights_gb  # a CPU computes in float32
    assert_refused(elsewhere.train, "--for-metal", "check")
    assert_refused(lambda: trainer(for_metal=True), "--max-memory-gb", "8, 16, 32 or 64")
    assert_refused(lambda: trainer(for_metal=True, max_memory_gb=0.0001), "even alone")
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    assert trainer(max_memory_gb=5).check().peak_memory_gb == predicted.peak_memory_gb
