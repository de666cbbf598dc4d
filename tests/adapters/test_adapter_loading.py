"""A run that starts from an adapter begins with that adapter's loss, whichever program made it."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx.utils import tree_map
from peft import LoraConfig, get_peft_model
from support.editing import assert_refused, edit_json
from support.mlx_vlm_oracle import mlx_vlm_logits
from support.oracle import Oracle
from support.ours import adapter, losses, metrics, train, tuned
from support.rows import ragged_rows
from support.tiny import FAMILIES

from mlx_vlmtrain import Collator, TrainConfig, Trainer, load
from mlx_vlmtrain.adapters.tuning import adapters, trained_tensors

ROWS = ragged_rows()[:2]


def assert_continues(model, loss, **settings):
    """Returns the trained tensors."""
    trained = train(model, ROWS, iters=1, adapter_path="start", **settings).model
    assert metrics("run")[0]["loss"] == pytest.approx(loss, abs=1e-4)
    reloaded = load(adapter_path="run")
    np.testing.assert_allclose(losses(reloaded, ROWS), losses(trained, ROWS), atol=1e-4)
    assert trained_tensors(reloaded.network).keys() == trained_tensors(trained.network).keys()
    return trained_tensors(trained.network)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 3, "lora_alpha": 5, "target_modules": ["v_proj"], "quantization_bits": 4},
        {"train_type": "dora", "train_projector": True, "train_vision": True},
        {"train_type": "full"},
    ],
    ids=["qlora", "dora", "full"],
)
def test_ours(tiny, settings):
    start = tuned(tiny("qwen3_vl"), **settings)
    start.save_adapter("start")
    assert assert_continues(None, losses(start, ROWS).mean()).keys() == trained_tensors(start.network).keys()


def test_a_run_may_train_more_than_the_adapter_did(tiny):
    start = tuned(tiny("qwen2_vl"), target_modules=["v_proj"])
    start.save_adapter("start")
    more = {"target_modules": ["up_proj"], "train_projector": True, "train_vision": True}
    names = " ".join(assert_continues(None, losses(start, ROWS).mean(), **more))
    assert [part in names for part in ("v_proj", "up_proj", "projector.", "tower.", "q_proj")] == [True] * 4 + [False]


@pytest.mark.parametrize(("name", "value"), [("lora_rank", 4), ("lora_alpha", 32), ("train_type", "dora")])
def test_flags_that_contradict_the_adapter(tiny, name, value):
    tuned(tiny("qwen2_vl")).save_adapter("start")
    config = TrainConfig(adapter_path="start", **{name: value})
    assert_refused(lambda: Trainer(None, ROWS, config), f"--{name.replace('_', '-')} is {value}", "adapter_config.json")


def save_from_mlx_vlm(folder, prepare):
    from mlx_vlm.trainer.peft.utils import save_adapter
    from mlx_vlm.utils import load_model

    model = load_model(folder)
    prepare(model)
    mx.random.seed(0)
    model.update(tree_map(lambda tensor: tensor + 0.02 * mx.random.normal(tensor.shape), model.trainable_parameters()))
    save_adapter(model, "start/adapters.safetensors")


def assert_continues_mlx_vlm(folder, item=ROWS[1]):
    ((inputs, first),) = Oracle(folder).turns(item)
    model = load(folder, "start")
    ours = model.network.head(model.network(Collator(model)([item])))
    np.testing.assert_allclose(ours, mlx_vlm_logits(folder, inputs, "start")[first - 1 : -1], atol=1e-3)
    assert abs(losses(model, ROWS) - losses(load(folder), ROWS)).max() > 0.01
    assert_continues(folder, losses(model, ROWS).mean())


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen2_vl", "lora"),
        ("idefics3", "dora"),
        pytest.param("llava", "lora", marks=pytest.mark.slow),
        ("qwen3_5", "full"),
    ],
)
def test_mlx_vlms(tiny, family, kind):
    from mlx_vlm.trainer.common.model import prepare_model_for_training

    save_from_mlx_vlm(tiny(family), lambda model: prepare_model_for_training(model, train_type=kind, lora_rank=4))
    assert_continues_mlx_vlm(tiny(family))


def test_mlx_vlms_on_a_base_that_it_quantized(tiny):
    from mlx_vlm.trainer.common.model import prepare_model_for_training

    save_from_mlx_vlm(tiny("qwen2_vl"), lambda model: prepare_model_for_training(model, quantization_bits=4))
    assert_continues_mlx_vlm(tiny("qwen2_vl"), ROWS[0])  # it quantizes the tower too, and we do not


def test_mlx_vlms_first_format(tiny, capsys):
    from mlx_vlm.trainer.peft.utils import get_peft_model

    save_from_mlx_vlm(tiny("qwen2_vl"), lambda model: get_peft_model(model, rank=4, alpha=8, dropout=0, legacy=True))
    assert {name[-2:] for name in adapter("start")} == {".A", ".B"}
    assert_continues_mlx_vlm(tiny("qwen2_vl"))
    assert "alpha / rank = 2" in capsys.readouterr().err


def save_from_peft(folder, **settings):
    """Returns its loss, and how many numbers PEFT trains."""
    oracle = Oracle(folder)
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"], **settings})
    oracle.model = get_peft_model(oracle.model, config).eval()
    trained = [parameter for parameter in oracle.model.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter in trained:
            parameter.add_(0.02 * torch.randn_like(parameter))
        oracle.model.save_pretrained("start")
        return oracle.loss(ROWS).item(), sum(parameter.numel() for parameter in trained)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (FAMILIES[0], {"target_modules": "all-linear"}),
        *(pytest.param(family, {"target_modules": "all-linear"}, marks=pytest.mark.slow) for family in FAMILIES[1:]),
        ("qwen2_vl", {"use_dora": True, "use_rslora": True}),
        ("qwen2_vl", {"bias": "lora_only"}),
        ("qwen2_vl", {"modules_to_save": ["merger"]}),
        ("qwen2_vl", {"modules_to_save": ["lm_head"]}),  # tied, until PEFT copies it
        ("qwen2_vl", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("qwen2_vl", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2_vl", {"target_modules": ["v_proj", "lm_head"]}),
        ("qwen3_5", {"modules_to_save": ["input_layernorm", "patch_embed"]}),
        ("llava", {"modules_to_save": ["multi_modal_projector", "lm_head"]}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts(tiny, family, settings):
    loss, count = save_from_peft(tiny(family), **settings)
    assert sum(tensor.size for tensor in assert_continues(None, loss).values()) == count


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts_copy_of_a_tied_embedding_leaves_the_head_alone(tiny):
    loss, _ = save_from_peft(tiny("qwen2_vl"), modules_to_save=["embed_tokens"])
    assert "lm_head.weight" in assert_continues(None, loss)


def test_pefts_saved_norms_leave_the_decoder_quantized(tiny):
    save_from_peft(tiny("qwen2_vl"), modules_to_save=["input_layernorm"])
    layers = adapters(load(adapter_path="start", quantization_bits=4).network)
    assert {layer.linear.quantization for layer in layers.values()} == {(64, 4, "affine")}


def test_training_a_projector_that_has_adapters(tiny):
    loss, _ = save_from_peft(tiny("llava"), target_modules=["linear_1"])
    assert "projector.linear_1.linear.weight" in assert_continues(None, loss, train_projector=True)
    save_from_peft(tiny("llava"), target_modules=["linear_1"], use_dora=True)
    config = TrainConfig(adapter_path="start", train_projector=True)
    assert_refused(lambda: Trainer(None, ROWS, config), "projector.linear_1", "DoRA", "--train-projector")


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga"),
        ({"r": None}, "r None"),
    ],
)
def test_peft_variants_that_would_mean_something_else(tiny, changes, fragment):
    save_from_peft(tiny("qwen2_vl"))
    edit_json("start/adapter_config.json", **changes)
    assert_refused(lambda: load(adapter_path="start"), "adapter_config.json", fragment)


def test_pefts_on_another_family(tiny):
    save_from_peft(tiny("idefics3"))
    assert_refused(lambda: load(tiny("qwen2_vl"), "start"), "no place for model.text_model", tiny("idefics3"))
