"""The report's section on how good a model each way of training gives, on pictures that no run has seen."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from . import machine
from .markdown import MISSING, table
from .own_runs import Result, run_missing
from .process import run_module
from .workspace import Workspace

ONE_TILE = {"max_image_tokens": 64, "fast": True}
FIXED = {"epochs": 3, "batch_size": 4, "learning_rate": 5e-4, "label_smoothing": 0, "metric_for_best_model": "loss"}
SMOLVLM_500M, DOCLING = {"model": "HuggingFaceTB/SmolVLM-500M-Instruct"}, {"model": "ibm-granite/granite-docling-258M"}
RECIPES: dict[str, dict[str, Any] | None] = {
    "base": None,
    "old defaults": ONE_TILE | FIXED,
    "new defaults": ONE_TILE,
    "--auto": {"auto": True},
    "--probe": ONE_TILE | {"probe": True},
    "320 tokens": ONE_TILE | {"max_image_tokens": 320},
    "1280 tokens": ONE_TILE | {"max_image_tokens": 1280},
    "exact": ONE_TILE | {"fast": False},
    "500M, old defaults": ONE_TILE | FIXED | SMOLVLM_500M,
    "500M": ONE_TILE | SMOLVLM_500M,
    "docling, old defaults": ONE_TILE | FIXED | DOCLING,
    "docling": ONE_TILE | DOCLING,
}
# How many seeds each recipe gets on each task, and what --thorough adds.
CHEAP = {"base": 1, "old defaults": 3, "new defaults": 3, "--auto": 1}
COSTLY = dict.fromkeys(CHEAP, 1)
SEEDS = {"fruit": CHEAP, "digits": CHEAP, "print": COSTLY, "cells": COSTLY, "boxes": {}}
THOROUGH = {
    "fruit": {"--auto": 3, "--probe": 3},
    "digits": {"--auto": 3, "--probe": 3, "500M, old defaults": 1, "500M": 1, "docling, old defaults": 1, "docling": 1},
    "print": {"320 tokens": 1, "1280 tokens": 1},
    "cells": {},
    "boxes": {"new defaults": 3, "exact": 3},
}
NAMES = tuple(f"quality-{task}" for task in SEEDS)
DRAWN = ("digits", "print")

METHOD = """\
The published SmolVLM-256M, on each task's test pictures: exact match, or for cells the F1 of boxes at IoU 0.5. A
cell has the mean, each seed's score, and the minutes of `train()` outside the vision tower, which is the time with
warm features. All but `--auto` have `--fast --max-image-tokens 64`, unless their name says otherwise. The old
defaults are 3 epochs at 5e-4, unsmoothed. The probe is the one that the runs with the new defaults report. "Boxes"
is cells with a quarter of its training pictures held out, so that what is chosen on it does not touch the test
pictures. "Other questions" are 20 about a word on a coloured ground, which have nothing to do with the task."""


def measure(task: str, recipe: str, seed: int, tasks: Path | None, workspace: Workspace) -> Result:
    folder = workspace.fresh_folder(_name(task, recipe, seed))
    settings = RECIPES[recipe]
    config = (settings or ONE_TILE) | {"seed": seed, "cache_dir": str(workspace.root / "cache")}
    model = config.pop("model", workspace.sources["smolvlm"])
    source = folder if task in DRAWN else tasks
    arguments = [task, str(source), model, json.dumps(config), str(folder)]
    run_module(["benchmarks.quality_run", *arguments, *["--base"] * (not settings)], folder / "log.txt", threads=1)
    return json.loads((folder / "result.json").read_text())


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    def run_seed(task: str, seed: int) -> bool:
        seeds = SEEDS[task] | (THOROUGH[task] if args.thorough else {})
        parts = {
            _name(task, recipe, seed): partial(measure, task, recipe, seed, args.tasks)
            for recipe, count in seeds.items()
            if seed < count
        }
        return run_missing(workspace, argparse.Namespace(only=parts, again=args.again), parts)

    tasks = [task for task in reversed(SEEDS) if f"quality-{task}" in args.only]  # the longest first
    if not args.tasks and set(tasks).difference(DRAWN):
        raise SystemExit("Fruit and cells need --tasks, the folder that holds their pictures. See docs/quality.md.")
    # A CPU does more with a run on each core than with all its cores on one.
    with ThreadPoolExecutor(1 if machine.ON_MAC else os.cpu_count()) as pool:
        jobs = [pool.submit(run_seed, task, seed) for seed in range(3) for task in tasks]
    return all(job.result() for job in jobs)


def report(workspace: Workspace) -> str:
    def results(task: str, recipe: str) -> list[Result]:
        return [saved["runs"] for seed in range(3) if (saved := workspace.load(_name(task, recipe, seed)))]

    tasks = [task for task in SEEDS if any(results(task, recipe) for recipe in RECIPES)]
    if not tasks:
        return ""
    rows = [[recipe, *(_cell(results(task, recipe)) for task in tasks)] for recipe in RECIPES]
    rows.insert(1, ["linear probe", *(_cell(results(task, "new defaults"), "probe") for task in tasks)])
    choices = [
        [task, str(seed), f"`{result['chosen']}`", f"{result['ratio']:.2f}", f"{result['tower_seconds'] / 60:.1f}"]
        for task in tasks
        for seed, result in enumerate(results(task, "--auto"))
    ]
    kept = [[recipe, *(_cell(results(task, recipe), "other_answers") for task in tasks)] for recipe in RECIPES]
    header = ["task", "seed", "`--auto` chose", "times a plain run", "minutes in the tower"]
    parts = [_measured(["", *tasks], rows), _measured(header, choices), _measured(["other questions", *tasks], kept)]
    return "\n\n".join(filter(None, ["## Quality", METHOD, *parts]))


def _measured(header: list[str], rows: list[list[str]]) -> str:
    shown = [row for row in rows if set(row[1:]) != {MISSING}]
    return table(header, shown) if shown else ""


def _name(task: str, recipe: str, seed: int) -> str:
    return f"quality-{task}.{recipe.strip('-').replace(',', '').replace(' ', '-')}.{seed}"


def _cell(results: list[Result], key: str = "score") -> str:
    scores = [result[key] for result in results if key in result]
    if not scores:
        return MISSING
    cell = f"{mean(scores):.2f}" + f" ({', '.join(f'{score:.2f}' for score in scores)})" * (len(scores) > 1)
    seconds = [result["seconds"] for result in results if key == "score" and "seconds" in result]
    return f"{cell}, {mean(seconds) / 60:.1f} min" if seconds else cell
