"""What was written against a release's manual keeps working."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
import release_runs
from release_surface import surface

from mlx_vlmtrain import Collator, TrainConfig, Trainer, load
from mlx_vlmtrain.config import usual_settings

RELEASES = [Path(__file__).with_name(commit) for commit in ("4f15151", "976bd51")]
# For each of argparse's `nargs`, those that take all that it took.
TAKES_AS_MUCH = {None: [None, "?", "+", "*"], 0: [0, "?", "*"], "+": ["+", "*"]}


@pytest.fixture(autouse=True)
def model_and_rows(isolated):
    for folder in ("model", "data"):
        shutil.copytree(RELEASES[0] / folder, folder)


def assert_still_callable(old, new, name):
    """Every call that `old` took means the same to `new`. A parameter may gain a default, or be added with one."""
    now = {parameter[0]: parameter for parameter in new}
    for index, (parameter, kind, *default) in enumerate(old):
        assert parameter in now, f"{name} lost {parameter}"
        _, new_kind, *new_default = now[parameter]
        assert new_kind in (kind, "POSITIONAL_OR_KEYWORD") and len(new_default) >= len(default), f"{name}: {parameter}"
        assert default in ([], [None], new_default), f"{name} changed the default of {parameter}"
        assert kind in ("KEYWORD_ONLY", "VAR_KEYWORD") or new[index][0] == parameter, f"{name} moved {parameter}"
        del now[parameter]
    assert all(default or kind.startswith("VAR") for _, kind, *default in now.values()), f"{name} needs more"


def assert_still_there(old, new):
    for name, bases in old["errors"].items():
        assert set(bases) <= set(new["errors"][name])
    for name, parameters in old["calls"].items():
        assert_still_callable(parameters, new["calls"][name], name)
    for owner, members in old["members"].items():
        for name, parameters in members.items():
            assert name in new["members"][owner], f"{owner} lost {name}"
            if parameters is not None:
                assert_still_callable(parameters, new["members"][owner][name], f"{owner}.{name}")
    for command, flags in old["flags"].items():
        now = new["flags"][command]
        for flag, was in flags.items():
            assert flag in now, f"{command} lost {flag}"
            assert now[flag]["values"] in TAKES_AS_MUCH.get(was["values"], [was["values"]]), flag
            assert "default" not in was or now[flag].get("default") == was["default"], flag
            assert not now[flag]["choices"] or (was["choices"] and set(was["choices"]) <= set(now[flag]["choices"]))
        required = {flag for flag in now if now[flag]["required"]}
        assert all(flags[flag]["required"] for flag in required & flags.keys())
        assert {now[flag]["name"] for flag in required} == {now[flag]["name"] for flag in required & flags.keys()}
    for owner, keys in old.get("keys", {}).items():
        assert set(keys) <= set(new["keys"][owner]), owner


def test_every_documented_name_signature_flag_and_key_remains():
    now = surface("model", release_runs.rows())
    # A default of None leaves a setting to the run, so what has to stay is the value that a run then uses.
    trainer = Trainer("model", release_runs.rows(), val_data=release_runs.rows()[:1])
    used = usual_settings(trainer.config) | {"beta": trainer._run.loss.objective.beta}
    used["epochs"] = Trainer("model", release_runs.rows(), {"algorithm": "grpo"}).config.epochs  # sft's has a rule
    had_values = {name for name, value in usual_settings().items() if value is not None} | {"epochs", "batch_size"}
    for parameter in now["calls"]["TrainConfig"]:
        if getattr(TrainConfig(), parameter[0]) is None and parameter[0] in had_values:
            parameter[2] = repr(used[parameter[0]])
    for release in RELEASES:
        assert_still_there(json.loads((release / "surface.json").read_text()), now)


def test_the_documented_options_of_an_answer_are_taken():
    """They are not in any signature."""
    model = load("model", max_image_tokens=4)
    asking = {"images": ["data/red.png"], "videos": [], "system": "Be brief.", "max_tokens": 3, "thinking": False}
    sampled = model.generate("Colour?", temperature=1, seed=1, **asking)
    assert "".join(model.stream("Colour?", temperature=1, seed=1, **asking)) == sampled
    assert model.generate("Colour?", temperature=1, seed=2, **asking) != sampled
    messages = [{"role": "user", "content": "Colour?"}]
    assert model.generate(messages, images=["data/red.png"], choices=["red", "blue"]) in ("red", "blue")
    assert json.loads(model.generate("Colour?", json_schema={"const": 7})) == 7


def test_a_loop_of_ones_own_takes_gradients_and_saves_its_adapter():
    model = load("model", max_image_tokens=4)
    model.add_adapters()
    batch = Collator(model, {"prompt": "What is this?"})([{"image": "data/red.png", "answer": "red"}])
    before, gradients = nn.value_and_grad(model.network, lambda: model.target_losses(batch).mean())()
    optim.AdamW(5e-4, bias_correction=True).update(model.network, gradients)
    model.save_adapter("by-hand")
    after = load(adapter_path="by-hand").target_losses(batch)
    assert after.mean() < before and mx.allclose(after, model.target_losses(batch))
