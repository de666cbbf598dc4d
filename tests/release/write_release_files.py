"""Writes the files that hold a release to its promises. Run it with that release installed.

    PYTHONPATH=tests python tests/release/write_release_files.py tests/release/COMMIT

Files that are written are never changed. A later release gets a folder of its own.
"""

import mlx_vlmtrain  # isort: skip

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import PIL
import release_runs
from release_surface import surface
from support import configs, tiny
from support.ours import losses, write_rows
from support.rows import picture, ragged_rows

from mlx_vlmtrain import lora
from mlx_vlmtrain.cli import run_command

YAML = """format_version: 1
model: model
dataset: data/captions.csv
columns: {answer: colour}
prompt: What colour is this?
learning-rate: 1e-2
iters: 3
no_cache: true
target_modules: [q_proj, v_proj]
report_rows: 0
"""


def write_inputs():
    usual = configs._decoder
    with (
        patch.dict(configs._TOWER, hidden_size=8, intermediate_size=16, num_attention_heads=2),
        patch.object(
            configs, "_decoder", lambda *a, **k: usual(*a, **k) | {"hidden_size": 16, "intermediate_size": 32}
        ),
    ):
        tiny.build("idefics3", "model")
    Path("data").mkdir()
    write_rows([row | {"size": index / 4} for index, row in enumerate(ragged_rows())], "data/rows.jsonl")
    colours = ["red", "green", "blue", "yellow", "black", "white"]
    for seed, colour in enumerate(colours):
        picture(24, 16 + 4 * seed, seed).save(f"data/{colour}.png")
    Path("data/captions.csv").write_text("image,colour\n" + "".join(f"{name}.png,{name}\n" for name in colours))
    pairs = [{"image": f"{name}.png", "question": "Colour?", "chosen": name, "rejected": "a cat"} for name in colours]
    Path("data/pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    Path("settings.yaml").write_text(YAML)


def write_runs():
    expected = {"pillow": PIL.__version__, "folders": {}, "losses": {}}
    for name in release_runs.RUNS:
        trainer = release_runs.trainer(name, pause_after=2 if name in release_runs.PAUSED else None)
        expected["folders"][name] = str(trainer.train().output_path)
        unbroken = release_runs.trainer(name, output_path=f"scratch/{name}").train()
        expected["losses"][name] = release_runs.losses(unbroken.output_path)
    assert run_command(lora.command, ["-c", "settings.yaml"]) == 0
    (from_yaml,) = {str(folder) for folder in Path("runs").iterdir()} - set(expected["folders"].values())
    expected["folders"]["yaml"], expected["losses"]["yaml"] = from_yaml, release_runs.losses(from_yaml)
    shutil.rmtree(from_yaml)
    model = mlx_vlmtrain.load("model", expected["folders"]["finished"])
    expected["adapter losses"] = losses(model, release_runs.rows()).tolist()
    return expected


def main(destination):
    mx.set_default_device(mx.cpu)
    work = Path(tempfile.gettempdir(), "mlx-vlmtrain-release")  # records hold this path, and it is gone afterwards
    work.mkdir()
    os.chdir(work)
    os.environ["MLX_VLMTRAIN_CACHE"] = "scratch/cache"
    write_inputs()
    expected, public = write_runs(), surface("model", release_runs.rows())
    for name, content in {"expected.json": expected, "surface.json": public}.items():
        Path(name).write_text(json.dumps(content, indent=1) + "\n")
    unread = shutil.ignore_patterns("scratch", "surface", "surface-export", "report.html", "*.sqlite")
    shutil.copytree(work, destination, ignore=unread)
    shutil.rmtree(work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
