"""The report's section on how near a small model comes to its teacher, on pictures that neither has seen."""

import argparse
import json
from functools import partial
from statistics import mean
from typing import Any

from .markdown import table
from .own_runs import Result, run_missing
from .process import run_module
from .workspace import Workspace

NAMES = ("distillation",)
DISTILL = {"algorithm": "distill"}
# Each student's settings, and its seeds.
RECIPES: dict[str, tuple[dict[str, Any] | None, int]] = {
    "teacher": (None, 1),
    "distill": (DISTILL, 2),
    "sft on its answers": ({}, 2),
    "distill, half on-policy": (DISTILL | {"lmbda": 0.5, "beta": 0.5}, 1),
    "distill, with a probe": (DISTILL | {"probe": True}, 2),
}
METHOD = """\
SmolVLM-500M is tuned on 80 labelled digits with `--probe`. It then teaches SmolVLM-256M on 220 other pictures with no
labels. Both are scored by exact match on 120 more. All have `--fast --max-image-tokens 64`, and the students hold out
no rows, so that each trains on the same. A cell has the mean and each seed's score."""


def measure(recipe: str, seed: int, workspace: Workspace) -> Result:
    folder, settings = workspace.fresh_folder(_name(recipe, seed)), RECIPES[recipe][0]
    config = json.dumps(None if settings is None else settings | {"seed": seed})
    arguments = [str(workspace.root), workspace.sources["smolvlm"], config, str(folder)]
    run_module(["benchmarks.distillation_run", *arguments], folder / "log.txt", threads=1)
    return json.loads((folder / "result.json").read_text())


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    parts = {
        _name(recipe, seed): partial(measure, recipe, seed)
        for seed in range(3)
        for recipe, (_, seeds) in RECIPES.items()
        if seed < seeds and "distillation" in args.only
    }
    return run_missing(workspace, argparse.Namespace(only=parts, again=args.again), parts)


def report(workspace: Workspace) -> str:
    rows = []
    for recipe in RECIPES:
        scores = [saved["runs"]["score"] for seed in range(3) if (saved := workspace.load(_name(recipe, seed)))]
        if scores:
            rows.append([recipe, f"{mean(scores):.3f} ({', '.join(f'{score:.3f}' for score in scores)})"])
    return "\n\n".join(["## Distillation", METHOD, table(["", "test score"], rows)]) if rows else ""


def _name(recipe: str, seed: int) -> str:
    return f"distillation.{recipe.replace(',', '').replace(' ', '-')}.{seed}"
