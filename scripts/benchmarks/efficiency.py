"""The report's section on our trainer alone: its share of the peak, its growth, and what grouping costs."""

import argparse
import json
from statistics import mean

from .markdown import table
from .own_runs import SHALLOW_LAYERS, Result, read_run, run_missing, shallow_smolvlm, tag_rows, text_rows, train, write
from .process import BenchmarkError, run_module
from .rows import TAGS
from .workspace import Workspace

SEEDS = (0, 1, 2)


def peak_share(workspace: Workspace) -> Result:
    if not workspace.load("qwen-3-epochs.ours"):
        raise BenchmarkError("It reads our side of qwen-3-epochs. Run that first.")
    log = workspace.fresh_folder("peak-share") / "log.txt"
    run_module(["benchmarks.matrix_peak"], log)
    config = json.loads((workspace.model("qwen") / "config.json").read_text())
    text = config.get("text_config", config)
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    keys = 2 * width * width * text["num_key_value_heads"] // text["num_attention_heads"]
    rest = 2 * width * width + 3 * width * text["intermediate_size"]
    # A weight costs 2 operations a row forward and 2 back. The first layer's q, k and v carry no gradient back.
    a_token = 4 * (layers * keys + (layers - 1) * rest) - 2 * (keys + width * width)
    a_target = 4 * (rest + width * text["vocab_size"])
    every_step = read_run(workspace.root / "runs" / "qwen-3-epochs.ours" / "output")["steps"]
    steps = [step for step in every_step if step["epoch"] > 1]
    operations = sum(step["computed_tokens"] * a_token + step["tokens"] * a_target for step in steps)
    looking = sum(step["frozen_seconds"] for step in every_step if step["epoch"] == 1)
    return {
        "peak": float(log.read_text().split()[-1]),
        "step": operations / sum(step["seconds"] for step in steps) / 1e9,
        "tower": _tower_operations(config["vision_config"]) / looking / 1e9,
    }


def _tower_operations(vision: dict[str, int]) -> float:
    """Of the blocks' weights and attention, for all the tags."""
    width, depth = vision["embed_dim"], vision["depth"]
    weights = (4 + 2 * vision["mlp_ratio"]) * width * width
    patches = [tag.size[0] * tag.size[1] / vision["patch_size"] ** 2 for tag in TAGS]
    return sum(depth * (2 * weights * count + 4 * width * count**2) for count in patches)


def growth(workspace: Workspace) -> Result:
    model = shallow_smolvlm(workspace)
    return {
        f"{rows} of {length:,}": train(
            workspace, "growth", model, write(workspace, "text", text_rows([length] * rows)), "--epochs 1"
        )
        for rows, length in ((16, 128), (160, 128), (1, 1024), (1, 4096))
    }


def grouping(workspace: Workspace) -> Result:
    data = write(workspace, "questions", tag_rows(workspace, range(12), 4))
    held_out = write(workspace, "held-out", tag_rows(workspace, range(12, 20), 4))
    common = f"--epochs 2 --learning-rate 5e-4 --metric-for-best-model loss --steps-per-eval 100 --val-data {held_out}"
    return {
        flag: [
            train(workspace, "grouping", workspace.model("smolvlm"), data, f"{common} {flag} --seed {s}") for s in SEEDS
        ]
        for flag in ("--group-by-image", "--no-group-by-image")
    }


PARTS = {"peak-share": peak_share, "growth": growth, "grouping": grouping}
NAMES = tuple(PARTS)


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, PARTS)


def report(workspace: Workspace) -> str:
    parts = []
    if saved := workspace.load("peak-share"):
        peak, step, tower = (saved["runs"][name] for name in ("peak", "step", "tower"))
        parts += [
            "## Share of the matrix-product peak",
            f"Updates of Qwen2-VL-2B with cached features reach {step:.0f} GFLOPS, which is {step / peak:.0%} of the "
            f"{peak:.0f} GFLOPS of the best large square\nproduct. "
            f"Only the frozen weights' products are counted. The frozen tower reaches {tower:.0f} GFLOPS, or "
            f"{tower / peak:.0%},\ncounting its blocks' weights and attention.",
        ]
    if saved := workspace.load("growth"):
        rows = [
            [
                title,
                f"{sum(step['seconds'] for step in result['steps']):.1f}",
                f"{max(step['peak_memory_gb'] for step in result['steps']) - result['summary']['weights_gb']:.2f}",
                f"{result['summary']['peak_memory_gb'] - result['summary']['weights_gb']:.2f}",
            ]
            for title, result in saved["runs"].items()
        ]
        parts += [
            "## Growth with rows and with length",
            f"One epoch of text rows, on SmolVLM cut to {SHALLOW_LAYERS} decoder layers.",
            table(["rows of tokens", "in updates, s", "peak above the weights, GB", "predicted, GB"], rows),
        ]
    if saved := workspace.load("grouping"):
        rows = [
            [
                f"`{flag}`",
                f"{mean(result['val_losses'][-1] for result in results):.3f}",
                ", ".join(f"{result['val_losses'][-1]:.3f}" for result in results),
                f"{mean(sum(step['computed_tokens'] for step in result['steps']) for result in results):,.0f}",
            ]
            for flag, results in saved["runs"].items()
        ]
        parts += [
            "## What grouping by image does to the held-out loss",
            "The published SmolVLM-256M, 12 drawn tags with 4 questions each, 2 epochs, and 8 other tags held out.",
            table(["", "held-out loss", "by seed", "tokens computed"], rows),
        ]
    return "\n\n".join(parts)
