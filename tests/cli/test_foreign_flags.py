"""Settings, habits and files that come from other trainers."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
import torch
from support.ours import train, tuned
from support.rows import ragged_rows
from transformers import AutoTokenizer

from mlx_vlmtrain import InputError, TrainConfig, Trainer, export_adapter, load
from mlx_vlmtrain.cli.flags import parse_training, parser_for
from mlx_vlmtrain.config import changed_settings
from mlx_vlmtrain.spelling import as_flags

MLX_LM = """
train: true
test: false
fine_tune_type: dora
optimizer: adamw
optimizer_config: {adamw: {weight_decay: 0.05, eps: 1e-8}, sgd: {}}
mask_prompt: true
iters: 110
val_batches: 25
resume_adapter_file: null
adapter_path: out
save_every: 7
grad_checkpoint: true
grad_accumulation_steps: 1
report_to: null
lora_parameters: {keys: [self_attn.q_proj], rank: 4, scale: 20.0, dropout: 0.1}
lr_schedule: {name: cosine_decay, warmup: 10, arguments: [1e-5, 100, 1e-7]}
"""


def settings(*flags, file=None):
    if file:
        Path("a.yaml").write_text(file)
    given = parse_training(parser_for("lora", None), [*flags, *(["-c", "a.yaml"] if file else [])])
    return changed_settings(TrainConfig(**given))


def test_an_mlx_lm_file_means_the_same_here(capsys):
    assert settings(file=MLX_LM) == {
        **{"train_type": "dora", "lora_rank": 4, "lora_alpha": 80, "lora_dropout": 0.1, "iters": 110},
        **{"target_modules": ("self_attn.q_proj",), "output_path": "out", "steps_per_save": 7, "weight_decay": 0.05},
        **{"lr_schedule": "cosine_decay", "learning_rate": 1e-5, "min_learning_rate": 1e-7, "warmup_steps": 10},
    }
    assert "Not needed here: val_batches" in capsys.readouterr().err


def test_trls_names_for_grpo():
    found = settings(file="{algorithm: grpo, num_generations: 6, num_iterations: 2, reward_funcs: [anls]}")
    assert found == {"algorithm": "grpo", "group_size": 6, "ppo_epochs": 2, "reward_functions": ("anls",)}
    assert settings(file="{algorithm: grpo, loss_type: dapo}") == {"algorithm": "grpo"}
    with pytest.raises(InputError, match=r"loss_type 'dr_grpo'.* one loss"):
        settings(file="{algorithm: grpo, loss_type: dr_grpo}")


def test_their_flags():
    theirs = [
        "--train",
        "--adapter-path",
        "out",
        "--resume-adapter-file",
        "old",
        "--save-every",
        "7",
        "--grad-checkpoint",
    ]
    assert settings(*theirs) == {"output_path": "out", "adapter_path": "old", "steps_per_save": 7}
    theirs = ["--full-finetune", "--train-mode", "orpo", "--train-on-completions", "--adapter-path", "old"]
    assert settings(*theirs) == {"train_type": "full", "algorithm": "orpo", "adapter_path": "old"}


def test_all_that_differs_is_listed_at_once_with_what_to_write():
    file = "optimizer: sgd\nmask_prompt: false\nbatch_size: 2\niters: 80\ngrad_accumulation_steps: 8\nepoch: 2\nzzz: 1"
    with pytest.raises(InputError) as raised:
        settings(file=file)
    for words in ("AdamW", "Only answers", "write batch_size 16 and iters 10", "Did you mean epochs?", "'zzz'"):
        assert words in str(raised.value)
    with as_flags(), pytest.raises(InputError, match="write --batch-size 8"):
        settings("--gradient-accumulation-steps", "4", file="batch_size: 2")
    with pytest.raises(InputError, match="decay ends with the run"):
        settings(file=MLX_LM.replace("iters: 110", "iters: 500"))


def test_an_adapter_path_that_is_meant_as_the_output(tiny):
    with pytest.raises(InputError, match=r"adapters does not exist.*output_path"):
        Trainer(tiny("qwen2_vl"), ragged_rows(), {"adapter_path": "adapters"})


def test_an_output_named_as_a_file_is_an_adapter_path(tiny):
    train(tiny("qwen2_vl"), ragged_rows()[:1], iters=1, output_path="tuned.safetensors")
    assert "with lora tuning" in repr(load(adapter_path="tuned.safetensors"))


@pytest.fixture
def foreign(tiny):
    """An adapter as PEFT writes it, with all that its Trainer leaves beside it."""
    tuned(tiny("qwen2_vl")).save_adapter("ours")
    export_adapter("ours", "peft", "peft")
    AutoTokenizer.from_pretrained(tiny("qwen2_vl")).save_pretrained("peft")
    shutil.copy(tiny("qwen2_vl") / "chat_template.jinja", "peft")
    torch.save({"lr": 1}, "peft/training_args.bin")
    torch.save({"state": {}}, "peft/optimizer.pt")
    return Path("peft")


@pytest.mark.parametrize("name", ["tower.safetensors", "extra_state.bin"])
def test_weights_beside_an_adapter_are_not_lost(foreign, capsys, name):
    load(adapter_path=foreign)
    assert "Warning" not in capsys.readouterr().err
    key = "base_model.model.model.visual.merger.ln_q.weight"
    if name.endswith(".bin"):
        torch.save({key: torch.ones(2)}, foreign / name)
    else:
        mx.save_safetensors(str(foreign / name), {key: mx.ones(2)})
    with pytest.raises(InputError, match=f"ignore=.*{name}"):
        load(adapter_path=foreign)
    load(adapter_path=foreign, ignore=[name])


def test_an_adapters_own_tokens_and_template_are_not_passed_over(foreign):
    template = foreign / "chat_template.jinja"
    template.write_text("{# the same, saved again #}" + template.read_text())
    load(adapter_path=foreign)
    tokenizer = AutoTokenizer.from_pretrained(foreign)
    tokenizer.add_tokens(["<cell>"])
    tokenizer.save_pretrained(foreign)
    template.write_text(template.read_text().replace("im_start|>", "im_start|>as "))
    with pytest.raises(InputError, match=r"'<cell>'.*ignore=.*tokenizer\.json.*chat_template\.jinja"):
        Trainer(None, ragged_rows(), {"adapter_path": foreign})
    Trainer(None, ragged_rows(), {"adapter_path": foreign, "ignore": ["tokenizer.json", "chat_template.jinja"]})


def test_files_in_a_models_folder_that_are_not_loaded_are_named(tiny, capsys):
    folder = shutil.copytree(tiny("qwen2_vl"), Path("model"))
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    torch.save({}, folder / "mm_projector.bin")
    Trainer(folder, ragged_rows())
    said = capsys.readouterr().err
    assert "also holds an adapter" in said and "'mm_projector.bin'" in said


@pytest.mark.parametrize(("words", "kind"), [([], "full"), (["True"], "full"), (["false"], None), (["0"], None)])
def test_full_finetune_reads_its_value(words, kind):
    assert parse_training(parser_for("lora", ""), ["--full-finetune", *words]).get("train_type") == kind
