"""The report's section on labelling: what the review page's order gains, its speed, and confidence by field."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from . import machine
from .markdown import table
from .own_runs import Result, run_missing
from .process import run_module
from .quality import ONE_TILE
from .workspace import Workspace

NAMES = ("labelling-order", "labelling-fields", "labelling-page")
TASKS, ORDERS, SEEDS = ("digits", "fruit"), ("ours", "random"), range(3)


def measure(name: str, module: list[str], config: dict[str, Any], workspace: Workspace) -> Result:
    folder, config = workspace.fresh_folder(name), config | {"cache_dir": str(workspace.root / "cache")}
    run_module([*module, workspace.sources["smolvlm"], json.dumps(config), str(folder)], folder / "log.txt", threads=1)
    return json.loads((folder / "result.json").read_text())


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    def run_one(name: str, module: list[str], config: dict[str, Any]) -> bool:
        only = argparse.Namespace(only=[name], again=args.again)
        return run_missing(workspace, only, {name: partial(measure, name, module, config)})

    jobs = []
    if "labelling-order" in args.only:
        if not args.tasks:
            raise SystemExit("Fruit needs --tasks, the folder that holds its pictures. See docs/quality.md.")
        for seed, task, order in ((seed, task, order) for seed in SEEDS for task in TASKS for order in ORDERS):
            module = ["benchmarks.labelling_run", task, order, str(Path(args.tasks))]
            jobs.append((f"labelling-{task}.{order}.{seed}", module, ONE_TILE | {"probe": True, "seed": seed}))
    if "labelling-fields" in args.only:
        jobs.append(("labelling-fields", ["benchmarks.fields_run"], ONE_TILE))
    with ThreadPoolExecutor(1 if machine.ON_MAC else os.cpu_count()) as pool:
        succeeded = list(pool.map(lambda job: run_one(*job), jobs))
    if "labelling-page" in args.only:  # alone, since it is timed
        succeeded.append(run_one("labelling-page", ["benchmarks.page_run"], {}))
    return all(succeeded)


def report(workspace: Workspace) -> str:
    parts, rows = [], []
    for task, order in ((task, order) for task in TASKS for order in ORDERS):
        runs = [saved["runs"] for seed in SEEDS if (saved := workspace.load(f"labelling-{task}.{order}.{seed}"))]
        for kind in ("tuned", "probe") if runs else ():
            scores = ([own[count][kind] for own in runs] for count in runs[0])
            rows.append([task, order, kind, *(f"{mean(own):.2f} ({min(own):.2f} to {max(own):.2f})" for own in scores)])
    if rows:
        parts.append(table(["task", "order", "answered by", "20 labels", "40 labels", "80 labels"], rows))
    if saved := workspace.load("labelling-fields"):
        parts.append(
            "Of {fields} fields, {wrong} are wrong. The least confident fifth holds {by_field} of those, or {by_row} "
            "if each field has its row's confidence.".format(**saved["runs"])
        )
    if saved := workspace.load("labelling-page"):
        parts.append(table(["the page, on 10,000 pictures", ""], ([*line] for line in saved["runs"].items())))
    return "\n\n".join(["## Labelling", *parts]) if parts else ""
