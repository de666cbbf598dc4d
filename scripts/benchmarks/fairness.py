"""Whether the sides did the same work, and had the machine to themselves."""

import math
from collections.abc import Iterator

from .measure import Measurement
from .workloads import Workload

# Other processes may use this share of one core, on average, before a time is marked as disturbed.
QUIET = 0.15


def doubts(workload: Workload, results: dict[str, Measurement]) -> Iterator[str]:
    sequences = workload.rows_trained * (2 if workload.algorithm == "dpo" else 1)
    for side, result in results.items():
        training, usage = result.training, result.usage
        if training.updates != workload.updates:
            yield f"{side} made {training.updates} updates, not {workload.updates}"
        if training.sequences not in (None, sequences):
            yield f"{side} trained on {training.sequences} sequences, not {sequences}"
        if training.image_tokens == 0:
            yield f"{side} saw no image"
        if not all(loss is not None and math.isfinite(loss) for loss in training.losses):
            yield f"the loss of {side} is not finite"
        if (usage.others_cpu_seconds or 0) > QUIET * usage.wall_seconds:
            yield f"other processes used {usage.others_cpu_seconds:.0f} s of CPU while {side} ran"

    for what, values in {
        "trainable parameters": {result.training.trainable_parameters for result in results.values()},
        "image tokens": {result.training.image_tokens for result in results.values()} - {None},
        "weights": {result.weights for result in results.values()},
        "hardware": {result.hardware for result in results.values()},
    }.items():
        if len(values) > 1:
            yield f"the sides differ in {what}: {', '.join(sorted(map(str, values)))}"

    # The other trainers also score the newline after the end-of-turn token: one more target a sequence.
    targets = {result.training.target_tokens for result in results.values()} - {None}
    if targets and max(targets) - min(targets) > sequences:
        yield f"the sides differ in target tokens: {', '.join(map(str, sorted(targets)))}"
