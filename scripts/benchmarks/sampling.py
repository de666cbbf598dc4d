"""The report's section on GRPO, beside mlx-vlm's."""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path

from .fairness import QUIET
from .markdown import table
from .measure import read_weights
from .own_runs import Result, run_missing, write
from .process import run_module
from .rows import TAGS, draw
from .sides import count_parameters, read_lines
from .workloads import BATCH_SIZE, LORA_ALPHA, LORA_RANK
from .workspace import Workspace

NAMES = ("grpo", "grpo-mlx-vlm")
PROMPT, GROUP_SIZE, MAX_TOKENS, EPOCHS = "Describe this tag in great detail.", 8, 16, 2
REWARD = """\
def letters(completions, **columns):
    return [len(set(text)) + len(text) / 100 for text in completions]
"""
METHOD = f"""\
The published SmolVLM-256M is asked "{PROMPT}" about {BATCH_SIZE} drawn tags for {EPOCHS} epochs, with one 64-token tile
a picture and groups of {GROUP_SIZE}. Both sample up to {MAX_TOKENS} tokens at temperature 1 with no top-p or top-k, and
have no KL term. The reward counts an answer's letters, so no group is equal and none is skipped. Times are of whole
processes, with an empty cache and no validation."""


def _flags(workspace: Workspace, folder: Path) -> list[str]:
    rows = []
    for tag in TAGS[:BATCH_SIZE]:
        draw(tag, folder / f"{tag.item}.png")
        rows.append({"prompt": PROMPT, "image": str(folder / f"{tag.item}.png"), "answer": tag.item})
    (folder / "reward.py").write_text(REWARD)
    model = workspace.model("smolvlm")
    read_weights(model)
    flags = {"--model": model, "--data": write(workspace, "grpo", rows), "--output-path": folder / "output"}
    flags |= {"--algorithm": "grpo", "--epochs": EPOCHS, "--batch-size": BATCH_SIZE, "--group-size": GROUP_SIZE}
    flags |= {"--lora-rank": LORA_RANK, "--lora-alpha": LORA_ALPHA, "--learning-rate": 1e-5, "--beta": 0}
    flags |= {"--max-completion-length": MAX_TOKENS, "--temperature": 1}
    flags |= {"--reward-functions-file": folder / "reward.py", "--reward-functions": "letters"}
    return [str(word) for pair in flags.items() for word in pair]


def measure(name: str, workspace: Workspace) -> Result:
    folder = workspace.fresh_folder(name)
    flags = _flags(workspace, folder)
    if name == "grpo":
        flags += ["--max-image-tokens", "64", "--val-fraction", "0", "--cache-dir", str(folder / "cache")]
        usage = run_module(["mlx_vlmtrain.lora", *flags], folder / "log.txt")
        steps = read_lines(folder / "output" / "metrics.jsonl")
        tokens, peak = sum(step["tokens"] for step in steps), max(step["peak_memory_gb"] for step in steps)
    else:
        flags += ["--top-p", "1", "--top-k", "0", "--steps-per-report", "1"]
        progress = folder / "progress.jsonl"
        usage = run_module(["mlx_vlm.train", *flags, "--progress-file", str(progress)], folder / "log.txt")
        steps = [line for line in read_lines(progress) if line["event"] == "train"]
        tokens, peak = steps[-1]["total_tokens"], max(step["peak_memory"] for step in steps)
    parameters = count_parameters(folder / "output" / "adapters.safetensors")
    return asdict(usage) | {"updates": len(steps), "tokens": tokens, "peak_gb": peak, "parameters": parameters}


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {name: partial(measure, name) for name in NAMES})


def report(workspace: Workspace) -> str:
    ours, theirs = (workspace.load(name) for name in NAMES)
    if not (ours and theirs):
        return ""
    rows, doubts = [], []
    for side, own in (("ours", ours["runs"]), ("mlx-vlm", theirs["runs"])):
        counts = (f"{own[name]:,}" for name in ("updates", "tokens", "parameters"))
        ratio = theirs["runs"]["wall_seconds"] / own["wall_seconds"]
        rows.append([side, f"{own['wall_seconds']:.1f}", f"{ratio:.1f}x", f"{own['peak_gb']:.2f}", *counts])
        if own["others_cpu_seconds"] > QUIET * own["wall_seconds"]:
            doubts.append(f"**Doubtful**: other processes used {own['others_cpu_seconds']:.0f} s while {side} ran.")
    header = ["side", "wall, s", "times as fast", "MLX peak, GB", "updates", "sampled tokens", "trainable"]
    return "\n\n".join(["## GRPO", METHOD, table(header, rows), *doubts])
