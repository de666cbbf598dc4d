"""The report's section on `predict`, beside `mlx_vlm.batch_generate`."""

import argparse
from dataclasses import asdict
from functools import partial

from .markdown import table
from .measure import read_weights
from .own_runs import Result, run_missing
from .process import run_module
from .rows import TAGS, draw
from .sides import read_lines
from .workspace import Workspace

NAMES = ("predict-mixed", "predict-equal")
PROMPT, MAX_TOKENS, PICTURES = "Describe this tag.", 32, 16
METHOD = f"""\
The published SmolVLM-256M answers "{PROMPT}" for {PICTURES} drawn tags, greedily, with one 64-token tile a picture and
up to {MAX_TOKENS} tokens an answer. Times are of whole processes, run back to back with an empty cache. mlx-vlm batches
only pictures of one size, and no two of the mixed ones have the same."""


def measure(is_mixed: bool, workspace: Workspace) -> Result:
    model, folder = workspace.model("smolvlm"), workspace.fresh_folder("predict")
    pictures = workspace.fresh_folder("predict-pictures")
    for number in range(PICTURES):
        tag = TAGS[number % len(TAGS)]
        size = (tag.size[0] + 4 * (number // len(TAGS)), tag.size[1]) if is_mixed else TAGS[0].size
        draw(tag._replace(size=size, aisle=str(number + 1)), pictures / f"{number:02}.png")
    read_weights(model)
    flags = {"--model": model, "--data": pictures, "--prompt": PROMPT, "--max-tokens": MAX_TOKENS}
    flags |= {"--max-image-tokens": 64, "--cache-dir": folder / "cache", "--output-path": folder / "ours.jsonl"}
    commands = {
        "ours": ["mlx_vlmtrain.predict", *(word for pair in flags.items() for word in pair)],
        "mlx-vlm": ["benchmarks.peer_answers", model, pictures, PROMPT, MAX_TOKENS, folder / "mlx-vlm.jsonl"],
    }
    results = {}
    for side, words in commands.items():
        usage = run_module(list(map(str, words)), folder / f"{side}.txt")
        results[side] = asdict(usage) | {"answers": [line["answer"] for line in read_lines(folder / f"{side}.jsonl")]}
    return results


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {name: partial(measure, name == "predict-mixed") for name in NAMES})


def report(workspace: Workspace) -> str:
    rows = []
    for name in NAMES:
        if saved := workspace.load(name):
            ours, theirs = saved["runs"]["ours"], saved["runs"]["mlx-vlm"]
            seconds = ours["wall_seconds"], theirs["wall_seconds"]
            same = sum(one == other for one, other in zip(ours["answers"], theirs["answers"], strict=True))
            times = (f"{value:.1f}" for value in seconds)
            rows.append(
                [name.removeprefix("predict-"), *times, f"{seconds[1] / seconds[0]:.2f}x", f"{same} of {PICTURES}"]
            )
    header = ["sizes", "`predict`, s", "mlx-vlm, s", "times as fast", "the same answer"]
    return "\n\n".join(["## Answering for a folder", METHOD, table(header, rows)]) if rows else ""
