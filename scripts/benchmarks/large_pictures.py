"""The report's section on --fast where pictures are most of each row: its time and its memory."""

import argparse
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from .markdown import table
from .measure import read_weights
from .own_runs import Result, read_run, run_missing, write
from .process import run_module
from .rows import QUESTIONS, TAGS, assistant, draw, user
from .workloads import BATCH_SIZE
from .workspace import Workspace

NAMES = ("large-pictures",)


def rows(workspace: Workspace) -> Path:
    """One update's worth of tags, drawn twice as wide and high."""
    (question, answer), found = QUESTIONS[0], []
    for tag in TAGS[:BATCH_SIZE]:
        image = workspace.fresh_folder(f"large-{tag.item}") / "tag.png"
        draw(tag, image)
        Image.open(image).resize((2 * tag.size[0], 2 * tag.size[1])).save(image)
        found.append({"messages": [user(question), assistant(answer, tag)], "images": [str(image)]})
    return write(workspace, "large", found)


def measure(workspace: Workspace) -> Result:
    model, data, folder = workspace.model("qwen"), rows(workspace), workspace.fresh_folder("large-pictures")
    read_weights(model)

    def train(name: str, *flags: str) -> Result:
        places = {"--model": model, "--data": data, "--output-path": folder / name, "--cache-dir": folder / "cache"}
        words = [str(word) for pair in places.items() for word in pair]
        usage = run_module(["mlx_vlmtrain.lora", *words, "--val-fraction", "0", *flags], folder / f"{name}.txt")
        return read_run(folder / name) | {"usage": asdict(usage)}

    forward = run_module(["benchmarks.forward_pass", str(model), str(data)], folder / "forward.txt")
    return {
        "forward": asdict(forward),
        "fast": train("fast", "--fast", "--epochs", "3"),
        "exact": train("exact", "--epochs", "1"),
    }


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {"large-pictures": measure})


def report(workspace: Workspace) -> str:
    saved = workspace.load("large-pictures")
    if not saved:
        return ""
    forward, fast, exact = (saved["runs"][name] for name in ("forward", "fast", "exact"))
    seconds = fast["usage"]["wall_seconds"], forward["wall_seconds"]
    memory = [max(s["peak_memory_gb"] for s in run["steps"]) - run["summary"]["weights_gb"] for run in (fast, exact)]
    tokens, parts = fast["summary"]["image_tokens"], exact["summary"]["micro_batches"]
    cells = [
        [title, f"{ours:{form}}", f"{other:{form}}", f"{ours / other:.2f}"]
        for title, (ours, other), form in (
            ("seconds, beside one forward pass over the rows", seconds, ".0f"),
            ("GB above the weights, beside the exact run", memory, ".2f"),
        )
    ]
    return "\n\n".join(
        [
            "## `--fast` on large pictures",
            f"Qwen2-VL-2B, on {BATCH_SIZE} rows whose pictures have {tokens['min']} to {tokens['max']} tokens. "
            "Times are of whole processes with an empty cache.\nThe forward pass is the tower's and the decoder's, "
            f"with no gradient. The exact run took an update in {parts} part{'s' * (parts > 1)}.",
            table(["", "`--fast`, 3 epochs", "the other", "ratio"], cells),
        ]
    )
