"""The report's section on --qat: the 4-bit export's score, beside that of plain training and then quantizing."""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import mean

from .markdown import table
from .own_runs import Result, run_missing
from .process import run_module
from .workspace import Workspace

RECIPES = {
    "plain": {},
    "--qat": {"qat": True},
    "--fast": {"fast": True},
    "--fast --qat": {"fast": True, "qat": True},
}
NAMES = ("qat",)
SEEDS = 3  # with --thorough

METHOD = """\
The published SmolVLM-256M on fruit, with `--max-image-tokens 64` and otherwise the defaults. Each run is exported with
`--format mlx` in 4 bits. A score is exact match on the test pictures, and a loss is the mean over answer tokens. A cell
has each seed's figure. The minutes are the processor's, in `train()` and outside the vision tower."""
COLUMNS = {
    "run's validation loss": ("val_loss", ".5f"),
    "export's": ("export_val_loss", ".5f"),
    "adapter's test score": ("adapter_score", ".2f"),
    "export's test score": ("export_score", ".2f"),
    "adapter's test loss": ("adapter_loss", ".3f"),
    "export's test loss": ("export_loss", ".3f"),
}


def measure(recipe: str, seed: int, tasks: Path, workspace: Workspace) -> Result:
    folder = workspace.fresh_folder(_name(recipe, seed))
    config = RECIPES[recipe] | {"max_image_tokens": 64, "seed": seed, "cache_dir": str(workspace.root / "cache")}
    arguments = [str(tasks / "fruit"), workspace.sources["smolvlm"], json.dumps(config), str(folder)]
    run_module(["benchmarks.qat_run", *arguments], folder / "log.txt", threads=1)
    return json.loads((folder / "result.json").read_text())


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    if "qat" not in args.only:
        return True
    if not args.tasks:
        raise SystemExit("qat needs --tasks, the folder that holds fruit/. See docs/quality.md.")
    parts = {
        _name(recipe, seed): partial(measure, recipe, seed, args.tasks)
        for seed in range(SEEDS if args.thorough else 1)
        for recipe in RECIPES
    }
    return run_missing(workspace, argparse.Namespace(only=parts, again=args.again), parts)


def report(workspace: Workspace) -> str:
    rows = []
    for recipe in RECIPES:
        results = [saved["runs"] for seed in range(SEEDS) if (saved := workspace.load(_name(recipe, seed)))]
        if results:
            cells = [", ".join(format(own[key], form) for own in results) for key, form in COLUMNS.values()]
            rows.append([recipe, *cells, f"{mean(own['seconds'] for own in results) / 60:.1f}"])
    header = ["", *COLUMNS, "minutes"]
    return "\n\n".join(["## Quantization-aware training", METHOD, table(header, rows)]) if rows else ""


def _name(recipe: str, seed: int) -> str:
    return f"qat.{recipe.replace('--', '').replace(' ', '-')}.{seed}"
