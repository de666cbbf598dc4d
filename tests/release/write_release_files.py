"""Writes the files that hold a release to its promises. Run it with that release installed.

    PYTHONPATH=tests python tests/release/write_release_files.py tests/release/COMMIT

Files that are written are never changed. A later release gets a folder of its own, once `release_manual.py` lists what
its manual shows. Every release uses the model and the rows in 4f15151, which are not stored again.
"""

import mlx_vlmtrain  # isort: skip

import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import PIL
import pytest
import release_runs
from release_manual import shown
from release_runs import HALF, PICTURES, WORK, lora, losses, predict, scores
from release_surface import json_lines, printed, surface
from support import ours
from support.rows import picture

from mlx_vlmtrain.predicting.output import ResultsFile

FIRST = Path(__file__).resolve().with_name("4f15151")
COLOURS = ("red", "green", "blue")
REWARDS = '''def letters(completions, size, **columns):
    """Differs between the answers of a random model, and reads a column."""
    return [sum(map(ord, text)) % 10 / 10 + weight for text, weight in zip(completions, size)]
'''
YAML = """format_version: 1
model: model
data:
  - data/questions.jsonl
  - path: data/tiles
    name: tiles
    prompt: Which colour?
    weight: 2
val_data: data/rows.jsonl
max-image-tokens: 4
fine_tune_type: dora
lora_parameters: {rank: 2, scale: 4.0, keys: [self_attn.v_proj]}
learning_rate: 1e-2
iters: 2
fast: true
grad_checkpoint: true
report_rows: 0
adapter_path: from-yaml
"""


def write_inputs():
    for folder in ("model", "data"):
        shutil.copytree(FIRST / folder, folder)
    tiles = {f"tiles/{COLOURS[seed % 3]}/{seed:02}.png": COLOURS[seed % 3] for seed in range(12)}
    for seed, name in enumerate(tiles):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        picture(8, 8, 100 + seed).save(Path("data", name))
    questions = [{"image": name, "question": "Colour?", "answer": colour} for name, colour in tiles.items()]
    questions += [{"image": name, "question": "A cat?", "answer": "no"} for name in list(tiles)[::2]]
    files = {
        "questions": [row | {"size": index / 16} for index, row in enumerate(questions)],
        "preferences": [
            {"image": name, "question": "Colour?", "chosen": tiles[name], "rejected": "a cat"} for name in tiles
        ],
    }
    for name, rows in files.items():
        Path(f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("rewards.py").write_text(REWARDS)
    Path("settings.yaml").write_text(YAML)


def in_default_folder(name, *words):
    before = set(Path("runs").iterdir())
    lora(name, *words)
    (folder,) = set(Path("runs").iterdir()) - before
    return str(folder)


def write_runs():
    lora("judge")
    folders = {
        "finished": in_default_folder("finished"),
        "stopped early": in_default_folder("stopped early", "--early-stopping", 1),
    }
    unbroken, without_validation = {"finished": losses(folders["finished"])}, {}
    for name in release_runs.PAUSED:
        folders[name] = in_default_folder(name, "--max-minutes", 1e-9)  # which is one update
        lora(name, "--output-path", f"scratch/{name}")
        lora(name, "--output-path", f"scratch/new-{name}", "--val-fraction", 0)
        unbroken[name], without_validation[name] = losses(f"scratch/{name}"), losses(f"scratch/new-{name}")
    lora("stopped early", "--output-path", "scratch/early")
    unbroken["stopped early"] = losses("scratch/early")
    folders["held-out term"] = str(release_runs.trainer("held-out term", pause_after=2).train().output_path)
    release_runs.trainer("held-out term", output_path="scratch/term").train()
    unbroken["held-out term"] = losses("scratch/term")
    printed("lora", "-c", "settings.yaml")
    unbroken["yaml"] = losses("from-yaml")
    return {"folders": folders, "losses": unbroken, "losses without validation": without_validation}


def interrupted_after(count):
    """Ctrl-C comes as `predict` is about to write the next row."""
    add, written = ResultsFile.add, itertools.count()

    def adding(*given):
        if next(written) == count:
            raise KeyboardInterrupt
        add(*given)

    return patch.object(ResultsFile, "add", adding)


def write_answers(adapter):
    """Returns what the half-finished commands would have written."""
    shutil.copytree("data/tiles", PICTURES)
    predict(adapter, "whole.csv")
    for name in ("half.csv", "half.jsonl"):
        with interrupted_after(HALF), pytest.raises(AssertionError):  # since the exit code is 130
            predict(adapter, name)
    predict(adapter, "scratch/answers.jsonl")
    shutil.rmtree(PICTURES)
    return json_lines("scratch/answers.jsonl")


def write_results(folders):
    printed("audit", "--adapter-path", folders["finished"], "--output-path", "audit", "--max-tokens", 1)
    held_out = {}
    for name in ("finished", "stopped early"):
        scores(folders[name], "--predictions", "scratch/predictions.jsonl")
        held_out[name] = [row["where"] for row in json_lines("scratch/predictions.jsonl")]
    judged = printed("predict", "--adapter-path", "runs/judge", "--data", "data/preferences.jsonl").splitlines()
    return {
        "held out": held_out,
        "adapter losses": ours.losses(mlx_vlmtrain.load("model", folders["finished"]), release_runs.rows()).tolist(),
        "scores": [row[name] for row in map(json.loads, judged) for name in ("score", "rejected_score")],
        "answers": write_answers(folders["finished"]),
    }


def main(destination):
    mx.set_default_device(mx.cpu)
    WORK.mkdir()
    os.chdir(WORK)
    os.environ["MLX_VLMTRAIN_CACHE"] = "scratch/cache"
    write_inputs()
    expected = {"pillow": PIL.__version__, **write_runs()}
    expected |= write_results(expected["folders"])
    for name, content in {
        "expected.json": expected,
        "surface.json": shown(surface("model", release_runs.rows())),
    }.items():
        Path(name).write_text(json.dumps(content, indent=1) + "\n")
    for file in (FIRST / "data").iterdir():
        Path("data", file.name).unlink()
    unread = ("model", "scratch", "surface", "surface-export", "from-yaml", "*.html", "images-*", "__pycache__")
    shutil.copytree(WORK, destination, ignore=shutil.ignore_patterns(*unread))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
