"""The report's section on what --fast costs in quality, beside exact training."""

import argparse
import json
from functools import partial
from statistics import mean
from typing import NamedTuple

from .markdown import table
from .own_runs import Result, run_missing
from .process import run_module
from .workspace import Workspace

METHODS = ("exact", "fast")


class Trial(NamedTuple):
    task: str  # of fast_run.py
    score: str
    epochs: int = 3
    seeds: tuple[int, ...] = (0, 1, 2)


TRIALS = {
    "fast-tags": Trial("tags", "exact_match"),
    "fast-digits": Trial("digits", "exact_match"),
    "fast-shapes": Trial("shapes", "f1", epochs=8),
    "fast-long": Trial("tags", "exact_match", epochs=30, seeds=(0,)),
}
NAMES = tuple(TRIALS)

METHOD = """\
The published SmolVLM-256M, one 64-token tile an image, and a rate of 5e-4. Losses and scores are on held-out
rows, with the adapter on every token, as it is served. The last column is the same adapter's loss as `--fast` sees it.

- **tags**: the demo's 40 drawn shelf tags, read into JSON, with 20 held out. The score is exact match.
- **digits**: [the guide](guides/classify-a-folder.md)'s 80, with 50 held out. Exact match.
- **shapes**: 48 pictures of a shape in one of four corners, to be named and boxed, with 24 held out. The score is F1
  at IoU 0.5. Both methods use `--learning-rate 1e-3 --lr-schedule constant --grad-clip 0.05`, which was found with
  `--fast`: at 5e-4, neither gets past chance in so few updates."""


def measure(name: str, workspace: Workspace) -> Result:
    trial, results = TRIALS[name], {method: [] for method in METHODS}
    for method in METHODS:
        for seed in trial.seeds:
            folder = workspace.fresh_folder(f"{name}.{method}.{seed}")
            config = {"fast": method == "fast", "seed": seed, "epochs": trial.epochs}
            config |= {"output_path": str(folder / "output"), "cache_dir": str(workspace.root / "cache")}
            arguments = [trial.task, str(workspace.model("smolvlm")), json.dumps(config), str(folder)]
            run_module(["benchmarks.fast_run", *arguments], folder / "log.txt")
            results[method].append(json.loads((folder / "scores.json").read_text()))
    return results


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {name: partial(measure, name) for name in TRIALS})


def report(workspace: Workspace) -> str:
    rows = []
    for name, trial in TRIALS.items():
        saved = workspace.load(name)
        for method, runs in saved["runs"].items() if saved else ():
            cells = [_spread(runs, "val_loss", ".3f"), _spread(runs, trial.score, ".2f")]
            frozen = f"{mean(run['val_frozen_prefix_loss'] for run in runs):.3f}" if method == "fast" else ""
            rows.append([trial.task, runs[0]["step"], "`--fast`" if method == "fast" else method, *cells, frozen])
    if not rows:
        return ""
    header = ["task", "updates", "method", "loss (by seed)", "score (by seed)", "loss on the frozen prefix"]
    return "\n\n".join(["## What `--fast` costs in quality", METHOD, table(header, [list(map(str, r)) for r in rows])])


def _spread(runs: list[Result], key: str, form: str) -> str:
    values = [run[key] for run in runs]
    each = ", ".join(format(value, form) for value in values)
    return f"{mean(values):{form}} ({each})" if len(values) > 1 else each
