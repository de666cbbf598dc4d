"""The report's section on what Metal is asked to do: kernel launches, bytes moved and host waits."""

import argparse
import json

from .markdown import table
from .own_runs import Result, run_missing
from .process import run_module
from .workspace import Workspace

NAMES = ("launches",)
SIDES = ("ours", "mlx-vlm")
COLUMNS = {"launches": "launches", "bytes": "GB moved", "elementwise_bytes": "element-wise GB", "waits": "host waits"}


def count(workspace: Workspace) -> Result:
    folder, results = workspace.fresh_folder("launches"), {}
    for side in SIDES:
        output = folder / f"{side}.json"
        run_module(["benchmarks.launch_sides", side, workspace.sources["qwen"], str(output)], folder / f"{side}.txt")
        results[side] = json.loads(output.read_text())
    return results


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {"launches": count})


def report(workspace: Workspace) -> str:
    if not (saved := workspace.load("launches")):
        return ""
    ours = saved["runs"]["ours"]
    rows = [
        [title, side, *(_cell(name, saved["runs"][side]["counts"][title].get(name, 0)) for name in COLUMNS)]
        for title in ours["counts"]
        for side in SIDES
    ]
    return "\n\n".join(
        [
            "## What Metal is asked to do",
            "**These are counts from MLX's graphs, not timings on Metal.** The graphs are built as a GPU would get "
            f"them, for Qwen2-VL-2B\nin bfloat16 with LoRA. Rows have {ours['shortest']} to {ours['longest']} tokens, "
            "and both sides are given the image features.\nAn update includes the optimizer. mlx-vlm does not compile "
            "its own, which makes about half of its launches.",
            table(["", "side", *COLUMNS.values()], rows),
            ours["rules"],
        ]
    )


def _cell(name: str, value: int) -> str:
    return f"{value / 1e9:.2f}" if name.endswith("bytes") else f"{value:,}"
