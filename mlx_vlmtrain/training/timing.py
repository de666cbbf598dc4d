"""Estimates the device's time in a run's loop: its operations, counted from shapes, over its speed at a matrix product.

The ratio of two such estimates is the same on every call, so --auto chooses by them. command_time.py adds the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.nn as nn
import numpy as np

from ..adapters.fusing import linear_of
from ..adapters.lora import DoRALinear
from ..adapters.qat import fake_quantized
from ..data.collate import Packing, pack
from ..data.example import Example, PlacedImage
from ..data.image_processor import ImageProcessor
from ..inference.planning import ROWS_AT_ONCE
from ..kernels import device
from ..models.network import Network, trains
from ..models.pretrained.weights import linears
from .batch_source import TrainingData
from .rl.plan import RolloutPlan

SAMPLED_UPDATES = 20
SHARE_OF_PEAK = 0.65  # that whole layers reach, with their norms and activations
READING_TOKENS = 40  # a pass reads every weight, which takes about as long as computing this many tokens
# In the same unit: QAT's merging and quantizing of a weight, and a CPU's unpacking of one for each pass. A GPU's figure
# follows from the bytes that are moved, and is not measured.
QUANTIZING_TOKENS_ON_CPU, QUANTIZING_TOKENS_ON_GPU, UNPACKING_TOKENS = 220, 460, 180


class Calls(NamedTuple):
    """Counts the graphs that the host builds for a piece of work."""

    backward: float = 0  # passes with a gradient
    forward: float = 0
    steps: float = 0  # of decoding


class Counts(NamedTuple):
    """Counts the work that is left."""

    updates: int
    validations: int
    rows: float  # of those updates
    unseen_rows: float  # those of them whose pictures come for the first time
    unseen_held_out: int


@dataclass(frozen=True)
class Timing:
    """Holds the device's mean seconds for each kind of work, with nothing in the cache at the start."""

    update: float
    first_look: float  # the first time that a row's pictures are encoded, which the cache spares later
    validation: float
    data: TrainingData
    is_cached: bool
    is_fast: bool
    update_calls: Calls
    validation_calls: Calls
    operations: "Operations"
    speed: float  # operations a second, of all ranks together

    def counts(self, step: int = 0) -> Counts:
        """Returns the work that is left after this update, before any validation of it."""
        data, sampler = self.data, self.data.sampler
        updates = data.steps - step
        validations = math.ceil(data.steps / data.steps_per_eval) - max(step - 1, 0) // data.steps_per_eval
        unseen_updates = max(min(data.steps, sampler.updates_per_epoch * sampler.views) - step, 0)
        rows = len(data.train) / sampler.views / sampler.updates_per_epoch
        unseen_held_out = len(data.validation) * (step <= data.steps_per_eval)
        return Counts(
            updates, validations * bool(data.validation), updates * rows, unseen_updates * rows, unseen_held_out
        )

    def remaining(self, step: int = 0) -> float:
        """Returns the device's seconds that are left after this step."""
        left = self.counts(step)
        looks = left.rows + left.validations * len(self.data.validation)
        looks = left.unseen_rows + left.unseen_held_out if self.is_cached else looks
        return left.updates * self.update + left.validations * self.validation + looks * self.first_look

    def with_steps(self, steps: int) -> "Timing":
        return replace(self, data=replace(self.data, steps=steps))


def estimate(
    network: Network,
    image_processor: ImageProcessor,
    data: TrainingData,
    rollouts: RolloutPlan | None,
    fast: bool,
    is_cached: bool,
    ranks: int,
) -> Timing:
    """Estimates a run's `Timing`. `network` has its tuning applied, and need not be evaluated."""
    operations, speed = Operations(network), SHARE_OF_PEAK * device.product_speed(network.dtype) * ranks

    def packed(examples: Sequence[Example], frozen: bool) -> Packing:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return pack(sequences, image_processor, share_prefixes=True, freeze_prefixes=frozen)

    steps = range(1, min(data.sampler.updates_per_epoch, SAMPLED_UPDATES) + 1)
    sample = [[data.train[row] for row in data.sampler.update(step)] for step in steps]
    packings = [packed(examples, fast) for examples in sample]
    update = float(np.mean([operations.update(packing) for packing in packings]))

    rows = [example for examples in sample for example in examples]
    images = {image.key: image for example in rows for image in example.images}
    prefixes = {prefix.key: prefix for packing in packings for prefix in packing.prefixes}
    look = sum(map(operations.tower, images.values())) if network.frozen_cut() != "pixels" else 0
    look += sum(operations.forward(pack([own], image_processor)) + operations.quantizing for own in prefixes.values())

    held_out = data.validation[:SAMPLED_UPDATES]
    passes = [packed(held_out, frozen) for frozen in {False, fast}] if held_out else []
    towers = sum(
        operations.tower(image) for row in held_out for image in row.images if network.frozen_cut() == "pixels"
    )
    validation = (sum(map(operations.forward, passes)) + towers) * len(data.validation) / max(len(held_out), 1)
    update_calls = Calls(backward=1)
    checking = Calls(forward=len(passes) * math.ceil(len(data.validation) / ROWS_AT_ONCE))
    if data.scorer:  # a second pass over each prompt, and a step of decoding for each token of a batch's answers
        scored = len(data.scorer.examples)
        batches = math.ceil(scored / ROWS_AT_ONCE)
        checking = Calls(0, checking.forward + batches, max(row.targets for row in held_out) * batches)
        validation += (operations.forward(packed(held_out, False)) + towers) * scored / len(held_out)
        validation += operations.reading * checking.steps
    if rollouts:
        costs = [_rollout_costs(operations, image_processor, rollouts, data.sampler.update(step)) for step in steps]
        update, validation, tokens = np.mean(costs, axis=0).tolist()
        objective, updates = rollouts.objective, len(data.validation) / len(sample[0])
        update_calls = Calls(objective.passes, 1 + objective.needs_old_logprobs + bool(objective.beta), tokens)
        validation *= updates
        checking = Calls(0, updates * (1 + 2 * rollouts.has_reference), updates * tokens)
    seconds = update / speed, look / len(rows) / speed, validation / speed
    return Timing(*seconds, data, is_cached, fast, update_calls, checking, operations, speed)


def _rollout_costs(
    operations: "Operations", image_processor: ImageProcessor, rollouts: RolloutPlan, rows: Sequence[int]
) -> tuple[float, float, int]:
    """Returns the operations of an update on these rows, those of validating on them, and the steps of decoding.

    Answers are taken to be as long as the rows' own, or else half the limit. A reward model counts as one more policy.
    """
    config, objective, examples = rollouts.config, rollouts.objective, [rollouts.examples[row] for row in rows]
    most = config.max_completion_length
    lengths = [min(own.targets, most) if own.conversation.is_answered else most // 2 + 1 for own in examples]
    groups = [rollouts.dummy_group(row, config.group_size, length) for row, length in zip(rows, lengths)]
    packing = pack([sequence for group in groups for sequence in group.sequences], image_processor, share_prefixes=True)
    forward = operations.forward(packing)
    sampling = forward * (1 + bool(rollouts.reward.model)) + operations.reading * max(lengths)
    update = sampling + forward * (objective.needs_old_logprobs + bool(objective.beta))
    update += objective.passes * operations.update(packing) + 2 * operations.quantizing * bool(objective.beta)
    return update, sampling + 2 * forward * rollouts.has_reference, max(lengths)


def _weights(module: nn.Module) -> int:
    return sum(linear.inputs * linear.outputs * linear.active for linear in linears(module).values())


class Operations:
    """Counts operations. A weight costs 2 for each token, 2 to carry a gradient back, and 2 more if it trains."""

    def __init__(self, network: Network) -> None:
        self.network, self._tower, layers = network, network.tower, network.decoder.layers
        table = network.decoder.embed_tokens
        # Layers past the last that makes keys and values see the targets alone, as the head does.
        whole = network.decoder.trimmed_from + 1
        self._layers = sum(map(_weights, layers[:whole]))
        self._head = table.inputs * table.outputs + sum(map(_weights, layers[whole:]))
        self.token = 2 * (self._layers + self._head)
        packed = [own for own in linears(network.decoder).values() if own.quantization or own.fake_quantizer]
        is_unpacked = device.prefers_dense_product(ROWS_AT_ONCE)
        self._unpacking = (
            2 * UNPACKING_TOKENS * is_unpacked * sum(_weights(own) for own in packed if own.weight.ndim == 2)
        )
        self.reading = READING_TOKENS * self.token + self._unpacking  # what a step of decoding costs in any case
        tuned = list(filter(trains, fake_quantized(network)))
        tokens = QUANTIZING_TOKENS_ON_GPU if device.on_gpu() else QUANTIZING_TOKENS_ON_CPU
        self.quantizing = 2 * tokens * sum(linear_of(layer).dense().size for layer in tuned)  # once for each update
        self._attention = table.inputs * len(layers)
        self._blocks = sum(map(_weights, self._tower.active_blocks()))
        self._tower_trains = network.frozen_cut() == "pixels"
        lowest = network.lowest_trained_layer()
        trains_whole = any(map(trains, linears(layers[-1]).values()))
        has_dora_in_qat = any(isinstance(layer, DoRALinear) for layer in tuned)  # `m` needs the unrounded product
        self._backward = (1 - lowest / len(layers)) * (2 if trains_whole or has_dora_in_qat else 1)

    def forward(self, packing: Packing) -> float:
        queries, keys = packing.attention_sizes()
        products = (len(packing.tokens) + READING_TOKENS) * self._layers + len(packing.labels) * self._head
        return 2 * products + 4 * self._attention * float(queries @ keys) + self._unpacking

    def update(self, packing: Packing) -> float:
        vision = 2 * sum(map(self.tower, packing.images)) if self._tower_trains else 0
        return self.forward(packing) * (1 + self._backward) + vision + self.quantizing

    def tower(self, image: PlacedImage) -> float:
        tower = self._tower
        patches = np.array([crop.width * crop.height / tower.patch_size**2 for crop in image.geometry.crops])
        attention = tower.width * len(tower.active_blocks())
        return float(2 * self._blocks * patches.sum() + 4 * attention * (patches @ patches))
