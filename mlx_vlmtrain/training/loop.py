"""The training loop: take a batch, compute its gradients, apply them, validate and save, until done or told to stop."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..errors import TrainingError
from ..kernels.device import GB, overflow_advice
from ..runs.record import Progress
from ..system.console import warn
from ..system.macos import process_memory
from .batch_source import BatchSource, GlobalBatch
from .callbacks import Callback
from .checkpointer import Checkpointer
from .learner import Gradients, Learner
from .setup import Run

MOST_SKIPS = 5  # in a row, or as more than this share of the updates so far:
MOST_SKIPPED_SHARE = 0.2


@dataclass
class LoopState:
    """Holds all that the loop changes, apart from tensors. The Trainer keeps it, to read and to ask for a stop."""

    progress: Progress = field(default_factory=Progress)
    should_stop: bool = False
    is_mid_update: bool = False  # some tensors have moved and others have not, so they must not be saved


def train_loop(
    run: Run, state: LoopState, source: BatchSource, learner: Learner, checkpointer: Checkpointer, callback: Callback
) -> str:
    """Trains from `state.progress` on, and returns the run's status. A signal ends it with StopRequested."""
    config, data, progress = run.config, run.data, state.progress
    first_step, deadline = progress.step, time.monotonic() + (config.max_minutes or math.inf) * 60
    if first_step == 0 and (untuned := source.begin()):
        _log_validation(run, progress, untuned, learner, callback)

    while True:
        if data.validates_after(progress.step) and progress.validated_step < progress.step:
            means = source.validate(progress.step)
            progress.note_validation(means["loss"], means.get("score"), means.pop("score_at_least", None))
            _log_validation(run, progress, means, learner, callback)
            checkpointer.save_if_best()

        if progress.step == data.steps:
            return "finished"
        if progress.is_out_of_patience(config.early_stopping):
            return "stopped early"
        if progress.step > first_step:
            # Clocks and callbacks differ between ranks, so the ranks decide together.
            if run.group.any(state.should_stop or time.monotonic() > deadline):
                return "paused"
            checkpointer.save_if_due()

        step, started = progress.step + 1, time.monotonic()
        learner.engine.frozen_seconds = 0.0
        batch = source.batch(step)  # the data's own answers, or rollouts that were just sampled and scored
        passes: list[Gradients] = []
        for _ in range(run.loss.objective.passes):  # more than one only for --ppo-epochs
            gradients = learner.gradients(batch.datums, batch.count, may_stop=not state.is_mid_update)
            state.is_mid_update = True
            learner.apply(gradients, run.schedule.rates(step))
            passes.append(gradients)
        mx.synchronize()  # Metal may report a failure only after the evaluation has returned
        progress.step, state.is_mid_update = step, False

        metrics = _update_metrics(run, step, batch, passes, time.monotonic() - started, learner.engine.frozen_seconds)
        progress.note_update(None if "skipped_rows" in metrics else metrics["loss"])
        callback.on_update(metrics)
        _check_skips(run, progress, learner)


def _update_metrics(
    run: Run, step: int, batch: GlobalBatch, passes: Sequence[Gradients], seconds: float, frozen_seconds: float
) -> dict[str, Any]:
    """Returns an update's line of metrics.jsonl."""
    metrics = {
        "step": step,
        **{name: sum(own.means[name] for own in passes) / len(passes) for name in passes[0].means},
        **batch.metrics,
        "rows": len(batch.examples),
        "epoch": (step - 1) // run.data.sampler.updates_per_epoch + 1,
        "learning_rate": run.schedule.rates(step)["main"],
        "grad_norm": sum(own.norm for own in passes) / len(passes),
        "computed_tokens": sum(own.computed_tokens for own in passes),
        "seconds": round(seconds, 4),
        "frozen_seconds": round(frozen_seconds, 4),
        "tokens_per_second": round(batch.metrics["input_tokens"] / seconds, 1),
        "peak_memory_gb": mx.get_peak_memory() / GB,
        "active_memory_gb": mx.get_active_memory() / GB,
        "cache_memory_gb": mx.get_cache_memory() / GB,
        "process_memory_gb": process_memory() / GB,
    }
    if not all(own.are_finite for own in passes):
        metrics["skipped_rows"] = [str(example.conversation.where) for example in batch.examples]
    return metrics


def _log_validation(run: Run, progress: Progress, means: dict[str, Any], learner: Learner, callback: Callback) -> None:
    if run.group.is_leader and not math.isfinite(means["loss"]) and not run.rollouts:
        warn(f"The validation loss is not finite. {overflow_advice(learner.engine.network.dtype)}")
    if run.teacher and "score" in means:  # the answers that it is taken on are model-labelled
        means["agreement"] = means.pop("score")
    callback.on_validation({"step": progress.step, **{f"val_{name}": mean for name, mean in means.items()}})


def _check_skips(run: Run, progress: Progress, learner: Learner) -> None:
    """Gives advice at the first update that was skipped for not being finite, and ends a run that skips too many."""
    steps, advice = run.data.steps, overflow_advice(learner.engine.network.dtype)
    are_enough = progress.skipped >= (2 if progress.step == steps else MOST_SKIPS)
    if progress.skipped_in_a_row >= min(MOST_SKIPS, steps):
        which = f"The last {progress.skipped_in_a_row} updates"
    elif are_enough and progress.skipped > MOST_SKIPPED_SHARE * progress.step:
        which = f"{progress.skipped} of the first {progress.step} updates"
    else:
        if run.group.is_leader and progress.skipped == progress.skipped_in_a_row == 1:
            warn(advice)
        return
    raise TrainingError(
        f"{which} had a loss or gradient that is not finite, and were not applied. {advice} Also look at the rows "
        "named above. With other settings or data, give another --output-path or --overwrite."
    )
