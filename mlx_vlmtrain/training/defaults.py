"""Sets the batch, the run's length and the learning rate from the count of rows and the model's width.

The rate has the shape of the Tinker cookbook's rule for Llama, which is the more careful of its two for wide models:

    rate = 5e-4 * (2000 / width) ** 0.78

Schulman et al. (2025), "LoRA Without Regret", find that short runs want up to half as much again, that a change of
LoRA's alpha acts as a change of rate, and that large batches hurt LoRA.
"""

import math
from typing import Any

from ..adapters.tuning import Tuning
from ..config import TrainConfig, changed_settings, usual_settings
from ..objectives.base import Objective

FEWEST_EPOCHS, MOST_EPOCHS = 3, 10
SMALLEST_BATCH = 4
MOST_RATE = 2e-3  # the highest that has been tried on a published model
LONG_RUN = 1000  # updates, from which on a run gets the rule's own rate
CLASS_SMOOTHING = 0.05  # half the usual 0.1, since it is also how often a sampled answer goes astray
CHOSEN_BY_AUTO = ("max_image_tokens", "probe", "augment", "fast", "learning_rate", "epochs")
SMALLEST_SIZE = 64  # tokens of a picture, from which --auto starts


def default_settings(
    config: TrainConfig, objective: Objective, tuning: Tuning, rows: int, width: int, can_score: bool, are_classes: bool
) -> dict[str, Any]:
    """Returns a value for each of these settings that `config` leaves to the run. `rows` are those of one epoch."""
    adapter_rate, full_rate = objective.learning_rates
    rate = full_rate if tuning.kind == "full" else adapter_rate
    values: dict[str, Any] = {"epochs": FEWEST_EPOCHS, "batch_size": SMALLEST_BATCH, "learning_rate": rate}
    if objective.is_supervised:
        values |= {"epochs": epochs_for(rows), "batch_size": batch_size_for(rows)}
        values["metric_for_best_model"] = "score" if can_score else "loss"
        if tuning.kind != "full":
            updates_per_epoch = math.ceil(rows / (config.batch_size or values["batch_size"]))
            steps = config.iters or (config.epochs or values["epochs"]) * updates_per_epoch
            values["learning_rate"] = rate_for(rate, width, steps, alpha=tuning.scale * tuning.rank)
    if "label_smoothing" in objective.settings:
        values["label_smoothing"] = CLASS_SMOOTHING if are_classes else 0.0
    if config.iters:
        del values["epochs"]
    return {name: value for name, value in values.items() if getattr(config, name) is None}


def left_to_auto(config: TrainConfig, objective: Objective) -> list[str]:
    """Returns the settings that --auto may choose, which are those that neither the user nor an adapter gave."""
    given = changed_settings(config).keys() | ({"epochs"} if config.iters else set())
    return [name for name in CHOSEN_BY_AUTO if name not in given and config.auto and objective.is_supervised]


def epochs_for(rows: int) -> int:
    """Gives 10 epochs up to about 80 rows and 3 from about 650, so that few rows still make enough updates."""
    return min(max(round(math.sqrt(8000 / rows)), FEWEST_EPOCHS), MOST_EPOCHS)


def batch_size_for(rows: int) -> int:
    """Doubles the batch at 8,000 rows, and again at each fourfold of that."""
    return SMALLEST_BATCH * 2 ** sum(rows >= many for many in (8_000, 32_000, 128_000))


def rate_for(base_rate: float, width: int, steps: int, alpha: float) -> float:
    """Scales the rate of a 2000-wide decoder. It is lowered for an alpha above the usual one, and never raised."""
    for_width = (2000 / width) ** 0.78
    for_length = min(max((LONG_RUN / steps) ** 0.25, 1), 1.5)
    for_alpha = min(usual_settings()["lora_alpha"] / alpha, 1)
    return rounded_rate(min(base_rate * for_width * for_length, MOST_RATE) * for_alpha)


def rounded_rate(rate: float) -> float:
    return float(f"{rate:.2g}")
