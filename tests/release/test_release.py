"""What was written against a release, or stored by it, keeps working."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import PIL
import pytest
import release_runs
from release_surface import surface
from support.ours import losses

from mlx_vlmtrain import evaluate, export_adapter, load, lora
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.models.network import Network

STORED = Path(__file__).with_name("4f15151")
EXPECTED = json.loads((STORED / "expected.json").read_text())
FOLDERS = EXPECTED["folders"]
ROUNDING = 1e-5  # another CPU's BLAS adds in another order


@pytest.fixture(autouse=True)
def stored_files(isolated):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    before = mx.default_device()
    mx.set_default_device(mx.cpu)
    yield
    mx.set_default_device(before)


def assert_still_callable(old, new, name):
    """Every call that `old` took means the same to `new`. A parameter may gain a default, or be added with one."""
    now = {parameter[0]: parameter for parameter in new}
    for index, (parameter, kind, *default) in enumerate(old):
        assert parameter in now, f"{name} lost {parameter}"
        assert now[parameter][1 : 2 + len(default)] == [kind, *default], f"{name} changed {parameter}"
        assert kind in ("KEYWORD_ONLY", "VAR_KEYWORD") or new[index][0] == parameter, f"{name} moved {parameter}"
        del now[parameter]
    assert all(default or kind.startswith("VAR") for _, kind, *default in now.values()), f"{name} needs more"


def test_every_public_name_signature_and_flag_remains():
    old, new = json.loads(Path("surface.json").read_text()), surface("model", release_runs.rows())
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
            assert (now[flag]["values"], now[flag].get("default")) == (was["values"], was.get("default")), flag
            assert set(was["choices"]) <= set(now[flag]["choices"]) and bool(was["choices"]) >= bool(
                now[flag]["choices"]
            )
        assert all(flags.get(flag, {}).get("required") for flag in now if now[flag]["required"])


def test_an_adapter_gives_the_same_losses_and_exports():
    model = load("model", FOLDERS["finished"])
    assert losses(model, release_runs.rows()).tolist() == pytest.approx(EXPECTED["adapter losses"], abs=ROUNDING)
    assert export_adapter(FOLDERS["finished"], "hf", "fused", model="model").logit_difference < 1e-3


def test_an_adapter_has_the_prompt_and_columns_of_its_run():
    scores = load("model", FOLDERS["finished"]).evaluate("data/captions.csv", max_tokens=1)
    assert {(row.question, *row.references) for row in scores.predictions} >= {("What colour is this?", "red")}


@pytest.mark.parametrize("directory", [".", "data"])
def test_a_finished_run_is_scored_on_the_rows_that_it_held_out(capsys, monkeypatch, directory):
    adapter, model = Path(FOLDERS["finished"]).resolve(), Path("model").resolve()
    monkeypatch.chdir(directory)
    words = ["--adapter-path", str(adapter), "--model", str(model), "--json", "--max-tokens", "1"]
    assert run_command(evaluate.command, words) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["tuned"]["loss"] == pytest.approx(EXPECTED["losses"]["finished"]["val_loss 4"], abs=ROUNDING)


@pytest.mark.parametrize("name", release_runs.PAUSED)
def test_a_paused_run_is_found_and_continues_to_the_same_losses(name, capsys):
    result = release_runs.trainer(name).train()
    assert str(result.output_path) == FOLDERS[name] and "after update 2" in capsys.readouterr().err
    assert release_runs.losses(result.output_path) == pytest.approx(EXPECTED["losses"][name], abs=ROUNDING)


@pytest.mark.parametrize("name", release_runs.RUNS)
def test_a_new_run_has_the_same_losses(name):
    result = release_runs.trainer(name, output_path="new", cache=False, cache_dir=None).train()
    assert release_runs.losses(result.output_path) == pytest.approx(EXPECTED["losses"][name], abs=ROUNDING)


def test_a_yaml_file_means_the_same_run():
    assert run_command(lora.command, ["-c", "settings.yaml"]) == 0
    assert release_runs.losses(FOLDERS["yaml"]) == pytest.approx(EXPECTED["losses"]["yaml"], abs=ROUNDING)


def test_a_feature_store_spares_the_tower(monkeypatch):
    encode = Network.encode

    def never_from_pixels(network, crops, start, end):
        assert start != "pixels"
        return encode(network, crops, start, end)

    monkeypatch.setattr(PIL, "__version__", EXPECTED["pillow"])  # part of each key
    monkeypatch.setattr(Network, "encode", never_from_pixels)
    result = release_runs.trainer("sft", output_path="new").train()
    assert release_runs.losses(result.output_path) == pytest.approx(EXPECTED["losses"]["sft"], abs=ROUNDING)
