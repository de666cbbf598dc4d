"""The trainers under comparison: how each is started, and what it says it did."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from .process import BenchmarkError, Usage, run_module
from .workloads import BATCH_SIZE, LORA_ALPHA, LORA_RANK, Workload


@dataclass(frozen=True)
class Job:
    workload: Workload
    model: Path
    data: Path
    folder: Path
    baseline: str | None  # another checkout of this project

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def shared_flags(self) -> list[str]:
        return [
            *("--model", str(self.model), "--data", str(self.data), "--output-path", str(self.output)),
            *("--epochs", str(self.workload.epochs), "--lora-rank", str(LORA_RANK), "--lora-alpha", str(LORA_ALPHA)),
            *(("--algorithm", "dpo") if self.workload.algorithm == "dpo" else ()),
        ]


@dataclass(frozen=True)
class Training:
    """A trainer's account of its run. What it does not report is None."""

    settings: str
    updates: int
    losses: list[float]
    trainable_parameters: int
    mlx_peak_gb: float | None = None
    target_tokens: int | None = None
    sequences: int | None = None
    image_tokens: int | None = None


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def count_parameters(file: Path) -> int:
    with safe_open(file, "numpy") as tensors:
        return sum(math.prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118


def tightest_budget(command: list[str], log: Path) -> str:
    """Our trainer refuses a budget that is too small, and names the least that would run."""
    too_small = 0.001
    run_module([*command, "--max-memory-gb", str(too_small)], log, expected_exit=2)
    named = [gb for gb in re.findall(r"--max-memory-gb (\d+(?:\.\d+)?)", log.read_text()) if float(gb) > too_small]
    if not named:
        raise BenchmarkError(f"The refusal in {log} names no --max-memory-gb that would run.")
    return named[-1]


def ours(job: Job, *flags: str, cache: Path | None = None, checkout: str | None = None) -> tuple[Usage, Training]:
    command = ["mlx_vlmtrain.lora", *job.shared_flags(), "--batch-size", str(BATCH_SIZE), "--val-fraction", "0"]
    command += ["--cache-dir", str(cache or job.folder / "cache")]
    settings = ["--max-image-tokens", "64"] if job.workload.model == "smolvlm" else []
    settings += flags
    if job.workload.least_memory:
        settings += ["--max-memory-gb", tightest_budget(command + settings, job.folder / "refusal.txt")]
    usage = run_module(command + settings, job.log, checkout=checkout)
    steps = [line for line in read_lines(job.output / "metrics.jsonl") if "loss" in line]
    return usage, Training(
        settings=" ".join(settings),
        updates=len(steps),
        losses=[step["loss"] for step in steps],
        trainable_parameters=count_parameters(job.output / "adapters.safetensors"),
        mlx_peak_gb=max(step["peak_memory_gb"] for step in steps),
        target_tokens=sum(step["tokens"] for step in steps),
    )


def fast_again(job: Job) -> tuple[Usage, Training]:
    cache = job.folder.with_name(f"{job.workload.name}.fast") / "cache"
    if not cache.exists():
        raise BenchmarkError("It uses the cache that the side `fast` leaves. Run that first.")
    return ours(job, "--fast", "--learning-rate", "2e-4", cache=cache)


def mlx_vlm(job: Job) -> tuple[Usage, Training]:
    # By default it pads to a multiple of 32, which is extra work on rows this short.
    settings = ["--train-on-completions", "--pad-to-multiple", "1"]
    micro_batch = 1 if job.workload.least_memory else BATCH_SIZE
    accumulation = BATCH_SIZE // micro_batch
    settings += ["--batch-size", str(micro_batch)]
    if job.workload.least_memory:
        settings += ["--gradient-accumulation-steps", str(accumulation), "--grad-checkpoint"]
    progress = job.folder / "progress.jsonl"
    reporting = ["--progress-file", str(progress), "--steps-per-report", str(accumulation)]
    usage = run_module(["mlx_vlm.train", *job.shared_flags(), *settings, *reporting], job.log)
    steps = [line for line in read_lines(progress) if line["event"] == "train"]
    return usage, Training(
        settings=" ".join(settings),
        updates=steps[-1]["optimizer_step"],
        losses=[step["train_loss"] for step in steps],
        trainable_parameters=count_parameters(job.output / "adapters.safetensors"),
        mlx_peak_gb=max(step["peak_memory"] for step in steps),
        target_tokens=steps[-1].get("total_tokens"),
        sequences=steps[-1].get("total_sequences"),
        image_tokens=steps[-1].get("total_vision_tokens"),
    )


def peft(job: Job) -> tuple[Usage, Training]:
    # torch keeps the tuned BLAS that it ships with.
    command = ["benchmarks.peft_trainer", *job.shared_flags(), "--batch-size", str(BATCH_SIZE)]
    usage = run_module(command, job.log, blas=False)
    steps = read_lines(job.output / "metrics.jsonl")
    return usage, Training(
        settings="",
        updates=len(steps),
        losses=[step["loss"] for step in steps],
        trainable_parameters=count_parameters(job.output / "adapter_model.safetensors"),
        target_tokens=sum(step["tokens"] for step in steps),
        sequences=sum(step["sequences"] for step in steps),
        image_tokens=sum(step["image_tokens"] for step in steps),
    )


SIDES: dict[str, Callable[[Job], tuple[Usage, Training]]] = {
    "ours": ours,
    "baseline": lambda job: ours(job, checkout=job.baseline),
    "fast": lambda job: ours(job, "--fast"),
    "fast-again": fast_again,
    "mlx-vlm": mlx_vlm,
    "peft": peft,
}
