"""The report's section on how many wrong labels `audit` finds."""

import argparse
import json
from functools import partial

from .markdown import table
from .own_runs import Result, run_missing
from .process import run_module
from .workspace import Workspace

NAMES = ("audit-tags", "audit-digits")
SEEDS = (0, 1, 2)
RANKINGS = {"audit": "`audit`", "whole": "the adapter at its full strength"}
METHOD = """\
The published SmolVLM-256M trains with `--fast` and the defaults on the 40 tags or the 80 digits, of which a tenth were
made wrong: a digit gets another digit, and a tag another item or one other digit in its price. Each seed picks other
rows. The table counts the wrong rows that are in the top fifth of each ranking."""


def measure(task: str, workspace: Workspace) -> Result:
    results = []
    for seed in SEEDS:
        folder = workspace.fresh_folder(f"audit-{task}.{seed}")
        config = json.dumps({"seed": seed, "cache_dir": str(workspace.root / "cache")})
        run_module(
            ["benchmarks.audit_run", task, str(workspace.model("smolvlm")), config, str(folder)], folder / "log.txt"
        )
        results.append(json.loads((folder / "caught.json").read_text()))
    return {"seeds": results}


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {name: partial(measure, name.removeprefix("audit-")) for name in NAMES})


def report(workspace: Workspace) -> str:
    tasks = {name.removeprefix("audit-"): saved["runs"]["seeds"] for name in NAMES if (saved := workspace.load(name))}
    rows = [
        [title, *(", ".join(f"{run[key]} of {run['wrong']}" for run in runs) for runs in tasks.values())]
        for key, title in RANKINGS.items()
    ]
    return "\n\n".join(["## Finding wrong labels", METHOD, table(["ranked by", *tasks], rows)]) if tasks else ""
