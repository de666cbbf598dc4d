"""The report's section that sets our trainer beside mlx-vlm and PEFT."""

import argparse
import sys
from collections.abc import Iterator

from .fairness import doubts
from .markdown import MISSING, number, table
from .measure import Measurement, measure, saved
from .process import BenchmarkError
from .workloads import BATCH_SIZE, LORA_ALPHA, LORA_RANK, WORKLOADS
from .workspace import Workspace

NAMES = tuple(WORKLOADS)
Results = dict[str, dict[str, Measurement]]  # by workload, then side
OURS = {
    "baseline": "baseline, exact",
    "ours": "exact",
    "fast": "`--fast` (another method)",
    "fast-again": "`--fast` again, warm cache",
}

METHOD = f"""\
Each time is one run of a whole process, from start to exit, with no validation, and a workload's sides run back to
back. The cache starts empty, except in the run that repeats `--fast` with another learning rate. All sides load the
same model folder, already in the system's file cache, and train on the same rows: 8 drawn images of mixed sizes, or 4
with four questions each (about 120 tokens an image for Qwen2-VL, one 64-token tile for SmolVLM), with short answers. An
update is {BATCH_SIZE} rows, and LoRA has rank {LORA_RANK} and alpha {LORA_ALPHA} on every decoder linear but the head.
Without Metal, weights are float32, both MLX trainers get OpenBLAS by `LD_PRELOAD`, and torch keeps its own BLAS.
mlx-vlm pads no further than a batch's longest row. It and PEFT also score the newline that follows an answer, which is
one more target a row. For least memory, we take the tightest `--max-memory-gb` that runs, and mlx-vlm takes one row at
a time with checkpointing. A GB is 10^9 bytes, and "above weights" is MLX's peak less the size of the weights."""


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    """Take the measurements asked for. One that fails does not cost a long benchmark the others."""
    succeeded = True
    for workload in (WORKLOADS[name] for name in args.only if name in WORKLOADS):
        for side in workload.sides:
            is_wanted = side in args.sides and (side != "baseline" or args.baseline)
            if is_wanted and (args.again or saved(workspace, workload, side) is None):
                try:
                    measure(workspace, workload, side)
                except BenchmarkError as error:
                    print(f"{workload.name}.{side}: {error}", file=sys.stderr)
                    succeeded = False
    return succeeded


def ratio_row(title: str, theirs: float | None, ours: float | None) -> list[str]:
    # A ratio needs both figures, and has no meaning when a peak stays below the size of the weights.
    ratio = theirs / ours if theirs and ours and min(theirs, ours) > 0 else None
    return [title, number(ratio, ".2f", "x")]


def speed_table(results: Results) -> str:
    rows = []
    for workload in (workload for workload in WORKLOADS.values() if not workload.least_memory):
        seconds = {side: result.usage.wall_seconds for side, result in results[workload.name].items()}
        for peer in (side for side in ("mlx-vlm", "peft") if side in seconds):
            ratios = [number(seconds[peer] / seconds[side] if side in seconds else None, ".2f", "x") for side in OURS]
            rows.append([f"{workload.title}, against {peer}", *ratios])
    return table(["times as fast", *OURS.values()], rows)


def memory_rows(results: Results) -> Iterator[list[str]]:
    def above_weights(workload: str, side: str) -> float | None:
        return results[workload][side].above_weights_gb if side in results[workload] else None

    def peak(workload: str, side: str) -> float | None:
        return results[workload][side].training.mlx_peak_gb if side in results[workload] else None

    usual, least = above_weights("qwen-1-epoch", "mlx-vlm"), above_weights("qwen-memory", "mlx-vlm")
    ours, tightest = above_weights("qwen-1-epoch", "ours"), above_weights("qwen-memory", "ours")
    for title, theirs, our in (
        ("Qwen2-VL-2B above weights, neither asked to save memory", usual, ours),
        ("Qwen2-VL-2B above weights, both at their least", least, tightest),
        ("SmolVLM-256M DPO, whole peak", peak("smolvlm-dpo", "mlx-vlm"), peak("smolvlm-dpo", "ours")),
    ):
        if theirs is not None or our is not None:
            yield ratio_row(title, theirs, our)


def run_cells(name: str, side: str, result: Measurement) -> dict[str, str]:
    usage, training = result.usage, result.training
    return {
        "workload": name,
        "side": side,
        "wall, s": number(usage.wall_seconds, ".1f"),
        "CPU, s": number(usage.cpu_seconds, ".1f"),
        "MLX peak, GB": number(training.mlx_peak_gb, ".2f"),
        "above weights": number(result.above_weights_gb, ".2f"),
        "peak RSS, GB": number(usage.peak_rss_gb, ".2f"),
        "updates": str(training.updates),
        "targets": number(training.target_tokens, ","),
        "trainable": number(training.trainable_parameters, ","),
        "weights": result.weights,
        "own flags": f"`{training.settings}`" if training.settings else MISSING,
    }


def report(workspace: Workspace) -> str:
    results: Results = {
        name: {side: result for side in workload.sides if (result := saved(workspace, workload, side))}
        for name, workload in WORKLOADS.items()
    }
    runs = [(name, side, result) for name, sides in results.items() for side, result in sides.items()]
    if not runs:
        return ""
    cells = [run_cells(*each) for each in runs]
    parts = [
        "## Beside other trainers",
        "Hardware: " + "; ".join(sorted({result.hardware for *_, result in runs})) + ".",
        "Versions: " + "; ".join(sorted({result.versions for *_, result in runs})) + ".",
        METHOD,
        speed_table(results),
        table(["MLX's peak memory, against mlx-vlm", "ours is smaller by"], memory_rows(results)),
        table(list(cells[0]), (list(row.values()) for row in cells)),
        "\n".join(
            f"- **Doubtful**, {name}: {doubt}." for name in results for doubt in doubts(WORKLOADS[name], results[name])
        ),
    ]
    return "\n\n".join(filter(None, parts))
