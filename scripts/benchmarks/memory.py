"""The report's section on memory: how well it is predicted, and whether it creeps."""

import argparse
import random

from .markdown import table
from .own_runs import SHALLOW_LAYERS, Result, read_run, run_missing, shallow_smolvlm, tag_rows, text_rows, train, write
from .sides import tightest_budget
from .workspace import Workspace

SETTINGS = {
    "defaults": "",
    "batch 2": "--batch-size 2",
    "4-bit": "--quantization-bits 4",
    "DoRA, dropout": "--train-type dora --lora-dropout 0.1",
    "full": "--train-type full",
    "projector": "--train-projector",
    "tower, batch 1": "--train-vision --batch-size 1",
}
UPDATES = 1000


def prediction(workspace: Workspace) -> Result:
    model, data = workspace.model("smolvlm"), write(workspace, "tags", tag_rows(workspace, range(4), 1))
    long = write(workspace, "long", text_rows([500], answer=300))
    command = ["mlx_vlmtrain.lora", "--model", str(model), "--data", str(long)]
    least = tightest_budget(command, workspace.fresh_folder("prediction") / "refusal.txt")
    jobs = {title: (data, flags) for title, flags in SETTINGS.items()}
    jobs |= {"500 tokens, 300 targets": (long, ""), "the same, tightest budget": (long, f"--max-memory-gb {least}")}
    return {
        f"SmolVLM, {title}": train(workspace, "prediction", model, rows, f"{flags} --iters 1")
        for title, (rows, flags) in jobs.items()
    }


def creep(workspace: Workspace) -> Result:
    chance = random.Random(0)
    data = write(workspace, "varied", text_rows(chance.randint(16, 80) for _ in range(UPDATES)))
    return train(workspace, "creep", shallow_smolvlm(workspace), data, "--epochs 1 --batch-size 1")


PARTS = {"memory-prediction": prediction, "memory-creep": creep}
NAMES = tuple(PARTS)


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, PARTS)


def _prediction_row(title: str, result: Result) -> list[str]:
    weights, predicted = result["summary"]["weights_gb"], result["summary"]["peak_memory_gb"]
    measured = max(step["peak_memory_gb"] for step in result["steps"])
    errors = (predicted / measured - 1, (predicted - weights) / (measured - weights) - 1)
    return [title, f"{predicted:.2f}", f"{measured:.2f}", *(f"{error:+.0%}" for error in errors)]


def report(workspace: Workspace) -> str:
    parts = []
    if saved := workspace.load("memory-prediction"):
        runs = saved["runs"]
        for title, name in (("defaults", "qwen-1-epoch"), ("tightest budget", "qwen-memory")):
            if workspace.load(f"{name}.ours"):
                runs[f"Qwen2-VL-2B, {title}"] = read_run(workspace.root / "runs" / f"{name}.ours" / "output")
        header = ["setting", "predicted, GB", "MLX's peak, GB", "error", "error above the weights"]
        parts += [
            "## The memory prediction",
            "SmolVLM makes one update, on 4 drawn tags unless the setting says otherwise.\n"
            "The Qwen2-VL runs are the one-epoch runs beside mlx-vlm.",
            table(header, (_prediction_row(*run) for run in runs.items())),
        ]
    if saved := workspace.load("memory-creep"):
        steps = saved["runs"]["steps"]
        windows = [steps[start : start + 100] for start in (100, 400, UPDATES - 100)]
        keys = ("process_memory_gb", "active_memory_gb", "cache_memory_gb")
        rows = [
            [f"{window[0]['step']} to {window[-1]['step']}", *(f"{max(s[key] for s in window):.3f}" for key in keys)]
            for window in windows
        ]
        parts += [
            f"## Memory over {UPDATES:,} updates",
            f"SmolVLM cut to {SHALLOW_LAYERS} decoder layers, on rows of 16 to 80 tokens. The most in each stretch:",
            table(["updates", "process, GB", "MLX active, GB", "MLX buffer cache, GB"], rows),
        ]
    return "\n\n".join(parts)
