"""An adapter's format, and its fit to a base model."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.editing import assert_refused, copied, edit_json, edit_tensors
from support.ours import adapter, losses, tuned
from support.rows import ragged_rows

from mlx_vlmtrain import TrainConfig, Trainer, load
from mlx_vlmtrain.adapters.tuning import adapters
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained

ROWS = ragged_rows()[:2]
KEY = "language_model.model.layers.1.self_attn.k_proj"
CONFIG, WEIGHTS = Path("adapter/adapter_config.json"), Path("adapter/adapters.safetensors")


def version_1(base):
    """Files like this are in users' hands: a change that this cannot survive needs a new format version."""
    return {
        "fine_tune_type": "lora",
        "num_layers": 2,
        "lora_parameters": {"rank": 2, "scale": 3.0, "dropout": 0.0, "keys": [KEY]},
        "mlx_vlmtrain": {
            "format_version": 1,
            "base_model": str(base),
            "base_revision": None,
            "model_type": "qwen2_vl",
            "quantization_bits": None,
            "max_image_tokens": 1280,
            "max_seq_length": 4096,
            "image_settings": json.loads((base / "preprocessor_config.json").read_text()),
            "dtype": None,
            "system": None,
            "trained_whole": [],
        },
    }


@pytest.fixture
def base(tiny):
    """With a version 1 adapter for it, written by hand."""
    CONFIG.parent.mkdir()
    CONFIG.write_text(json.dumps(version_1(tiny("qwen2_vl"))))
    mx.save_safetensors(str(WEIGHTS), {f"{KEY}.lora_a": mx.ones((64, 2)), f"{KEY}.lora_b": mx.full((2, 32), 0.5)})
    return tiny("qwen2_vl")


def test_version_1_is_written(tiny):
    model = tuned(tiny("qwen2_vl"), lora_rank=2, lora_alpha=6, target_modules=["layers.1.self_attn.k_proj"])
    model.save_adapter("adapter")
    expected = version_1(tiny("qwen2_vl"))
    optional = dict.fromkeys(("prompt", "question", "subset", "box_format", "box_frame"))
    optional |= {"ignore": [], **dict.fromkeys(("list_answers", "blank_images", "first_option"))}
    optional |= dict.fromkeys(("system_of_rows", "shows_options", "video_fps", "max_video_tokens"))
    expected["mlx_vlmtrain"] |= {
        **optional,
        "base_digest": Pretrained(tiny("qwen2_vl")).weights_digest,
        "algorithm": "sft",
        "columns": {},
        "answers_are_boxes": False,
        "answers_think": False,
        "classes": [],
        "choices": [],
        "schema": None,
    }
    assert json.loads(CONFIG.read_text()) == expected
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in adapter("adapter").items()}
    assert shapes == {f"{KEY}.lora_a": ((64, 2), np.float32), f"{KEY}.lora_b": ((2, 32), np.float32)}


@pytest.mark.parametrize("path", [CONFIG.parent, WEIGHTS])
def test_version_1_is_read(base, path):
    edit_json(CONFIG, "mlx_vlmtrain", added_by_a_later_release=True)
    (layer,) = adapters(load(adapter_path=path).network).values()
    np.testing.assert_allclose(layer.fused_weight() - layer.linear.weight, 3.0, atol=1e-6)


@pytest.mark.parametrize(
    ("section", "changes", "fragments"),
    [
        ("mlx_vlmtrain", {"format_version": 3}, ["version 3", "up to 2", "Upgrade"]),
        (None, {"mlx_vlmtrain": "ours"}, ["format version"]),
        ("mlx_vlmtrain", {"model_type": "qwen2_5_vl"}, ["qwen2_5_vl", "qwen2_vl", "config.json"]),
        ("mlx_vlmtrain", {"base_model": "/moved/away"}, ["/moved/away", "--model"]),
        (None, {"num_layers": 3}, ["3 decoder layers", "has 2"]),
        (None, {"fine_tune_type": "dora"}, [f"{KEY}.m"]),
        (None, {"fine_tune_type": "full"}, [f"{KEY}.lora_a"]),
        (None, {"fine_tune_type": "ia3"}, ["lora, dora or full"]),
        ("lora_parameters", {"rank": 4}, ["shape", "2", "4"]),
        ("lora_parameters", {"rank": "two"}, ["a rank and a scale"]),
        ("lora_parameters", {"scale": 0}, ["above zero"]),
        ("lora_parameters", {"keys": [KEY, "mlp.up_proj"]}, ["mlp.up_proj", "no tensors"]),
    ],
)
def test_config_that_does_not_fit(base, section, changes, fragments):
    edit_json(CONFIG, section, **changes)
    assert_refused(lambda: load(adapter_path="adapter"), "adapter", *fragments)
    assert_refused(lambda: Trainer(None, ROWS, TrainConfig(adapter_path="adapter")), *fragments)


@pytest.mark.parametrize(
    ("change", "fragments"),
    [
        (lambda t: t | {"backbone.q.lora_a": mx.ones((64, 2))}, ["no place for backbone.q.lora_a"]),
        (lambda t: t | {KEY.replace(".1.", ".7.") + ".lora_a": mx.ones((64, 2))}, ["no place", "layers.7"]),
        (lambda t: t | {f"{KEY}.m": mx.ones(32)}, [f"{KEY}.m"]),
        (lambda t: t | {f"{KEY}.lora_a": mx.ones((96, 2))}, ["(96, 2)", "(64, 2)"]),
        (lambda t: {f"{KEY}.lora_a": t[f"{KEY}.lora_a"]}, [f"lacks {KEY}.lora_b"]),
        (lambda t: {}, ["no tensors"]),
    ],
)
def test_tensors_that_do_not_fit(base, change, fragments):
    edit_tensors(WEIGHTS, change)
    assert_refused(lambda: load(adapter_path="adapter"), WEIGHTS, base / "config.json", "trained on", *fragments)


def test_a_family_with_the_same_names_and_shapes(base, tiny):
    assert_refused(lambda: load(tiny("qwen2_5_vl"), "adapter"), "qwen2_vl", "qwen2_5_vl", base)


def test_a_full_fine_tune_must_be_complete(tiny):
    tuned(tiny("qwen2_vl"), train_type="full").save_adapter("adapter")
    edit_tensors(WEIGHTS, lambda tensors: {name: t for name, t in tensors.items() if ".layers.1." not in name})
    assert_refused(lambda: load(adapter_path="adapter"), "lacks language_model.model.layers.1.")


def test_damaged_or_missing_files(base):
    WEIGHTS.write_bytes(WEIGHTS.read_bytes()[:-8])
    assert_refused(lambda: load(adapter_path="adapter"), WEIGHTS, "damaged")
    for file in (WEIGHTS, CONFIG):
        file.unlink()
        assert_refused(lambda: load(base, "adapter"), f"{file} does not exist")


def test_a_moved_base_is_quiet_and_other_image_settings_are_not(base, capsys):
    folder = copied(base)
    np.testing.assert_array_equal(losses(load(folder, "adapter"), ROWS), losses(load(adapter_path="adapter"), ROWS))
    assert "image settings" not in capsys.readouterr().err
    edit_json(folder / "preprocessor_config.json", max_pixels=10_000)
    load(folder, "adapter")
    assert "image settings" in capsys.readouterr().err
