"""Families are found from their folders, from entry points and from `register_family`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import mlx.core as mx
import pytest
from support.editing import assert_refused, copied, edit_json, edit_tensors
from support.manual import examples
from support.ours import write_rows
from support.rows import ragged_rows

import mlx_vlmtrain
from mlx_vlmtrain import load, register_family
from mlx_vlmtrain.models.families import llava
from mlx_vlmtrain.models.families.registry import FAMILIES, FamilyRegistry
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained

SOURCE = Path(mlx_vlmtrain.__file__).parent
OWN_RECIPE_AND_ALIAS = r"""
from dataclasses import replace

class ToyRecipe(models.GgufRecipe):
    architecture, projector = "llama", "mlp"

    def vision_names(self):
        return super().vision_names() | {r"projector\.fc(\d)": r"mm.\1"}

FAMILY = replace(FAMILY, aliases={"Toy": "model"}, gguf_recipe=ToyRecipe)
"""
COMMANDS = """
import json, sys
sys.modules["torch"] = None  # it is slow to import
from mlx_vlmtrain.__main__ import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    assert not main(), sys.argv
"""


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(FAMILIES, "__dict__", vars(FamilyRegistry()))
    yield
    sys.modules.pop("toy_family", None)


def install(code, target="toy_family:FAMILY"):
    """Writes a package as pip would, and returns the folder to put on the path."""
    metadata = Path("site/toy_vlm-1.0.dist-info").resolve()
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-vlm\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[mlx_vlmtrain.families]\ntoy = {target}\n")
    Path("site/toy_family.py").write_text(code)
    return metadata.parent


def run_with_the_manuals_family(*commands):
    (code,) = examples("adding-a-family.md")
    path = os.pathsep.join(map(str, [install(code + OWN_RECIPE_AND_ALIAS), SOURCE.parent]))
    words = [sys.executable, "-c", COMMANDS, json.dumps([command.split() for command in commands])]
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_commands_train_load_and_export_the_family_of_an_installed_package(tiny):
    def with_an_mlp(tensors):
        del tensors["model.connector.modality_projection.proj.weight"]
        mlp = {"weight": mx.eye(64), "bias": mx.zeros(64)}
        return tensors | {f"model.connector.fc{n}.{leaf}": tensor for n in (1, 2) for leaf, tensor in mlp.items()}

    folder = copied(tiny("idefics3"))
    edit_json(folder / "config.json", model_type="toy")
    edit_tensors(folder / "model.safetensors", with_an_mlp)
    (folder / "preprocessor_config.json").write_text("{}")
    data = write_rows(ragged_rows()[:2])
    run_with_the_manuals_family(
        f"lora --model model --data {data} --iters 1 --learning-rate 0.01 --val-fraction 0 --output-path run",
        "export --adapter-path run --format hf --output-path hf",
        "export --adapter-path run --format gguf --output-path gguf",
        "generate --model hf --prompt What? --image rows-1-0.png --max-tokens 2",
    )
    name = "model.text_model.layers.1.mlp.down_proj.weight"
    base, fused = (mx.load(f"{model}/model.safetensors")[name] for model in ("model", "hf"))
    (written,) = (own for own in gguf.GGUFReader("gguf/model.gguf").tensors if own.name == "blk.1.ffn_down.weight")
    assert mx.array_equal(mx.array(written.data), fused) and not mx.allclose(base, fused)


@pytest.mark.slow
def test_the_self_test_covers_the_family_of_an_installed_package():
    assert re.search(r"^ok +toy ", run_with_the_manuals_family("check --self-test"), re.MULTILINE)


def test_a_family_that_is_registered_after_a_look_up_is_found_by_type_and_alias(tiny, monkeypatch):
    folder = copied(tiny("llava"))
    edit_json(folder / "config.json", model_type="llava_mine")
    assert_refused(lambda: Pretrained(folder), "'llava_mine'")
    family = replace(llava.FAMILY, model_types=("llava_mine",), aliases={"Mine": "me/mine"})
    register_family(family)
    register_family(family)  # as a package does that also has an entry point for it
    asked = []
    monkeypatch.setattr("mlx_vlmtrain.models.pretrained.hub.download", lambda name, *_: asked.append(name) or folder)
    assert Pretrained("mine").family is family and asked == ["me/mine"]
    assert list(FAMILIES).index(family) == len(FAMILIES) - 1


def test_a_family_with_no_alias_is_named_among_the_supported_types(tmp_path):
    register_family(replace(llava.FAMILY, model_types=("toy1",), aliases={}))
    (tmp_path / "config.json").write_text('{"model_type": "toy2"}')
    assert_refused(lambda: Pretrained(tmp_path), "'toy2'", "toy1")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"aliases": {}}, "'llava'"),
        ({"model_types": ("mine",), "aliases": {"SmolVLM": "me/mine"}}, "'smolvlm'"),
        ({"model_types": "mine", "aliases": {}}, "model_types"),
    ],
)
def test_a_family_that_cannot_be_registered_names_its_module_and_changes_nothing(changes, cause):
    before = list(FAMILIES)
    assert_refused(lambda: register_family(replace(llava.FAMILY, **changes)), cause, __name__)
    assert list(FAMILIES) == before and FAMILIES.find("mine") is None


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import a_module_that_is_missing", "a_module_that_is_missing"),
        ("", "FAMILY"),
        ("FAMILY = {}", "dict"),
        (
            f"import dataclasses, {llava.__name__} as it\nFAMILY = dataclasses.replace(it.FAMILY, aliases={{}})",
            "'llava'",
        ),
    ],
    ids=["import fails", "no such name", "not a family", "clash"],
)
def test_a_broken_entry_point_names_its_package_each_time(tiny, monkeypatch, code, cause):
    monkeypatch.syspath_prepend(install(code))
    for _ in range(2):
        assert_refused(lambda: load(tiny("llava")), "toy-vlm", cause)


def test_no_other_source_file_of_the_models_kernels_or_exporters_names_a_family():
    names = "|".join(model_type for family in FAMILIES for model_type in family.model_types)
    files = [file for package in ("models", "kernels", "exporting") for file in (SOURCE / package).rglob("*.py")]
    naming = [file.name for file in files if "families" not in file.parts and re.search(names, file.read_text())]
    assert naming == ["gguf_vocabulary.py"]  # llama.cpp calls one kind of tokenizer "gemma4"
