"""No setting is dropped or ignored without a word, and a run's command repeats it."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.rows import picture, row

from mlx_vlmtrain import TrainConfig, Trainer, config
from mlx_vlmtrain.cli.flags import parse_training, parser_for, read_yaml
from mlx_vlmtrain.runs.identity import command_line
from mlx_vlmtrain.spelling import respelled

ROWS = [row([picture(56, 56, seed), "Colour?"], "red", system="Be brief.") for seed in range(2)]


def parsed(*words):
    settings = parse_training(parser_for("lora", ""), words)
    return TrainConfig(**{name: value for name, value in settings.items() if name not in ("model", "data")})


def test_repeated_lists_add_up():
    found = parsed(*shlex.split("--target-modules q_proj --columns image=a --target-modules v,o --columns answer=b"))
    assert (found.target_modules, found.columns) == (("q_proj", "v", "o"), {"image": "a", "answer": "b"})
    assert parsed("--columns", "answer=Total, USD,image=a").columns == {"answer": "Total, USD", "image": "a"}


@pytest.mark.parametrize(
    ("words", "yaml", "warning"),
    [
        ("--model a --model-path b", "", "'b' is used, and 'a' is not"),
        ("--columns answer=a --columns answer=b", "", "'b' is used, and 'a' is not"),
        ("", "epochs: 1\nepochs: 2", "gives epochs twice"),
        ("", "lora_rank: 1\nlora-rank: 2", "gives lora-rank twice"),
        ("--epochs 2 --epochs 2", "epochs: 1", None),
    ],
)
def test_a_value_that_is_replaced_is_named(words, yaml, warning, capsys):
    Path("run.yaml").write_text(yaml)
    parsed("-c", "run.yaml", *words.split())
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"vision_learning_rate": 1e-4}, "--vision-learning-rate has no effect without --train-vision"),
        ({"projector_learning_rate": 1e-4}, "--projector-learning-rate has no effect without --train-projector"),
        ({"prompt": "Size?"}, "--prompt has no effect"),
        ({"system": "Be long."}, "--system has no effect"),
        ({"box_frame": "stored"}, "--box-frame has no effect"),
        ({"adapter_path": ""}, "--adapter-path is empty"),
        ({"output_path": ""}, "--output-path is empty"),
        ({"warmup_steps": 11}, "--warmup-steps 11 is longer"),
        ({"metric_for_best_model": "score"}, "--metric-for-best-model has no effect"),
        ({"epochs": 5, "iters": 2}, "--epochs has no effect"),
        ({"beta": 0.5}, "--beta has no effect"),
        ({"train_type": "full", "lora_rank": 8}, "--lora-rank has no effect"),
        ({"lr_schedule": "constant", "min_learning_rate": 0}, "--min-learning-rate has no effect"),
        ({"cache": False, "cache_size_gb": 1}, "--cache-size-gb has no effect"),
        ({"train_vision": True, "vision_learning_rate": 1e-4, "warmup_steps": 3, "system": ""}, None),
        ({"train_projector": True, "projector_learning_rate": 1e-4, "min_learning_rate": 0}, None),
    ],
    ids=str,
)
def test_a_setting_with_no_effect_is_named(tiny, settings, warning, capsys):
    Trainer(tiny("qwen2_vl"), ROWS, settings)
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert len(warnings) == bool(warning) and all(respelled(warning) in line for line in warnings)


@given(text=st.text("-x =`'\"$\n@", min_size=1), number=st.floats(0, 1))
def test_the_recorded_command_gives_the_same_settings(text, number):
    settings = TrainConfig(
        prompt=text, output_path=text, learning_rate=number, target_modules=["-a", "b"], columns={"answer": "-a, b"}
    )
    assert parsed(*shlex.split(command_line("-model", "-rows.csv", settings))[3:]) == settings


def test_a_later_setting_changes_only_the_runs_that_use_it(tiny):
    @dataclass(frozen=True, kw_only=True)
    class Later(TrainConfig):
        novelty: int = config.tuning(0, "a setting of a later release")

    today, unused, used = (Trainer(tiny("qwen2_vl"), ROWS, c) for c in (TrainConfig(), Later(), Later(novelty=1)))
    assert today.output_path == unused.output_path != used.output_path


def through_json(config):
    return TrainConfig(**json.loads(json.dumps(asdict(config))))


def through_yaml(config):
    Path("settings.yaml").write_text(yaml.safe_dump(asdict(config)))
    return TrainConfig(**read_yaml(Path("settings.yaml")))


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_equal_configs_are_the_same_run_also_after_json_or_yaml(tiny, capsys, algorithm):
    start = TrainConfig(iters=1, lora_rank=2, max_image_tokens=4, report_rows=0, output_path="start")
    Trainer(tiny("qwen2_vl"), ROWS, start).train()
    for settings in (TrainConfig(algorithm=algorithm), TrainConfig(algorithm=algorithm, adapter_path="start")):
        assert all(type(value).__module__ == "builtins" for value in vars(settings).values())
        capsys.readouterr()
        first = Trainer(tiny("qwen2_vl"), ROWS, settings)
        assert through_json(settings) == through_yaml(settings) == settings
        for again in (through_json(settings), through_yaml(settings), through_json(first.config)):
            other = Trainer(tiny("qwen2_vl"), ROWS, again)
            assert (other.config, other.output_path) == (first.config, first.output_path)
        # An adapter also passes on its budget for videos, and to give that for these rows is worth a warning.
        assert settings.adapter_path or "Warning" not in capsys.readouterr().err
        assert first.config.beta == {"sft": None, "grpo": 0}[algorithm]
        assert first.config.max_image_tokens == (4 if settings.adapter_path else 1280)
