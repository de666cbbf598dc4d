"""Splits each update into micro-batches that fit in memory. The split never changes the result."""

import copy
import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ..config import TrainConfig
from ..data.batch_sampler import BatchSampler, chunks, split_to_fit
from ..data.collate import Packing, pack
from ..data.example import Example, TokenSequence
from ..data.image_processor import ImageProcessor
from ..data.video_processor import VideoGeometry
from ..errors import InputError
from ..kernels import device
from ..objectives import objective_named
from .footprint import Footprint

ENOUGH_TOKENS = 4096  # a larger micro-batch takes more memory and is no faster
SERVED_TOKENS = 1024  # few, so that validation does not set the peak of a --fast run
CANDIDATES = 8  # of the largest rows and updates, by each measure, are laid out and costed


@dataclass(frozen=True)
class MicroBatch:
    """Holds the examples of one forward and backward pass."""

    indices: list[int]  # into the examples that were split
    examples: list[Example]
    packing: Packing


class MemoryPlan:
    """Fits a run's examples into the memory limit. It turns on gradient checkpointing only if a row needs it."""

    def __init__(
        self,
        footprint: Footprint,
        image_processor: ImageProcessor,
        examples: Sequence[Example],
        config: TrainConfig,
        all_slots: bool = False,
        other_work: int = 0,
    ) -> None:
        """`other_work` is the bytes that some pass between updates needs."""
        self.footprint, self._image_processor, self._all_slots = footprint, image_processor, all_slots
        self.freeze_prefixes, self._is_gradient_free = bool(config.fast), False
        # Rows would share the dropout mask of a prefix that they shared.
        self.share_prefixes = not config.lora_dropout
        self.budget = device.memory_budget(config.max_memory_gb)
        self.room = self.budget - footprint.resident
        rows = [self._pack(examples, [row]) for row in largest_rows(examples)]
        plain, checkpointed = (
            max(footprint.training_bytes(row.packing, is_on) for row in rows) for is_on in (False, True)
        )
        self.gradient_checkpointing = plain > self.room
        self._token_limit = max(ENOUGH_TOKENS, 2 * max(len(row.packing.tokens) for row in rows))
        least = max(min(plain, checkpointed), other_work)
        if config.fast:  # validation still runs each row whole
            least = max(
                least,
                *(footprint.inference_bytes(self.as_served()._pack(examples, row.indices).packing) for row in rows),
            )
        if least > self.room:
            worst = max(rows, key=lambda row: footprint.training_bytes(row.packing, True)).examples[0]
            raise self._refusal(worst, footprint.resident + least, config)

    def as_served(self) -> "MemoryPlan":
        """Returns the plan for passes with no gradient in which the adapters act on every token, even with --fast."""
        if not self.freeze_prefixes:
            return self
        plan = copy.copy(self)
        plan.freeze_prefixes, plan._is_gradient_free = False, True
        plan._token_limit = SERVED_TOKENS
        return plan

    def split(self, examples: Sequence[Example], indices: Sequence[int]) -> list[MicroBatch]:
        """Splits these of the examples into micro-batches. Those that share a picture stay together if they can."""
        if not indices:
            return []
        whole = self._pack(examples, list(indices))
        if self._fits(whole):
            return [whole]
        by_image = sorted(indices, key=lambda index: [image.info.digest for image in examples[index].images])
        runs = split_to_fit(by_image, lambda run: self._fits(self._pack(examples, run)))
        return [self._pack(examples, run) for run in runs]

    def split_for_inference(
        self, examples: Sequence[Example], indices: Sequence[int], most: int
    ) -> Iterator[MicroBatch]:
        """Splits any number of examples, `most` at a time, and lays out no more of them than that."""
        return (part for chunk in chunks(indices, most) for part in self.split(examples, chunk))

    def split_group(self, sequences: Sequence[TokenSequence]) -> list[list[TokenSequence]]:
        """Splits the answers to one prompt into runs that each fit. Each run computes the prompt once."""

        def fits(run: Sequence[TokenSequence]) -> bool:
            packing = pack(run, self._image_processor, self.share_prefixes)
            return self.footprint.training_bytes(packing, self.gradient_checkpointing) <= self.room

        return [list(sequences)] if sequences and fits(sequences) else split_to_fit(sequences, fits)

    def peak_of(self, part: MicroBatch) -> int:
        return self.footprint.resident + self.footprint.training_bytes(part.packing, self.gradient_checkpointing)

    def peak(self, examples: Sequence[Example], sampler: BatchSampler, steps: int) -> tuple[int, int]:
        """Returns the predicted peak over these updates, and the most micro-batches that one of the largest takes."""
        updates = [sampler.update(step) for step in range(1, steps + 1)]
        splits = [self.split(examples, rows) for rows in largest(examples, updates)]
        return max(self.peak_of(part) for parts in splits for part in parts), max(map(len, splits))

    def inference_peak(self, examples: Sequence[Example], groups: list[list[int]]) -> int:
        parts = [part for rows in largest(examples, groups) for part in self.split(examples, rows)]
        return self.footprint.resident + max(
            (self.footprint.inference_bytes(part.packing) for part in parts), default=0
        )

    def paced(self, part: MicroBatch) -> AbstractContextManager[None]:
        """Limits MLX while a gradient is evaluated, so that it cannot allocate a chunk of logits before its turn."""
        footprint = self.footprint
        working = footprint.training_bytes(part.packing, self.gradient_checkpointing)
        return device.paced(working - footprint.trained - footprint.head_bytes(part.packing))

    def _pack(self, examples: Sequence[Example], rows: list[int]) -> MicroBatch:
        chosen = [examples[row] for row in rows]
        sequences = [sequence for example in chosen for sequence in example.sequences]
        return MicroBatch(
            rows,
            chosen,
            pack(sequences, self._image_processor, self.share_prefixes, self._all_slots, self.freeze_prefixes),
        )

    def _fits(self, part: MicroBatch) -> bool:
        within_tokens = len(part.packing.tokens) <= self._token_limit
        return within_tokens and self._needs(part) <= self.room

    def _needs(self, part: MicroBatch) -> int:
        if self._is_gradient_free:
            return self.footprint.inference_bytes(part.packing)
        return self.footprint.training_bytes(part.packing, self.gradient_checkpointing)

    def _refusal(self, example: Example, needed: int, config: TrainConfig) -> InputError:
        least = enough_gb(needed)
        fixes = [f"--max-memory-gb {least:g} (if the machine has it)"]
        if config.train_type == "full":
            fixes.append("--train-type lora")
        elif self.footprint.is_quantization_aware:  # which learns little on 4 bits, and an adapter keeps to its base
            fixes += [] if self.footprint.quantized or config.adapter_path else ["--quantization-bits 8"]
        elif not self.footprint.quantized:
            fixes.append("--quantization-bits 4")
        if device.on_gpu() and self.footprint.value_bytes == 4:
            fixes.append("--dtype bfloat16")
        if config.train_vision:
            fixes.append("leaving out --train-vision")
        if self.room > 0:
            share = self.room / (needed - self.footprint.resident)
            seen = max((image.geometry for image in example.images), key=lambda own: own.tokens, default=None)
            kind, fewest = "image", self._image_processor.fewest_image_tokens
            if isinstance(seen, VideoGeometry):
                kind, fewest = "video", seen.video_processor.fewest_tokens
            if seen and seen.tokens > fewest:
                fixes.append(f"--max-{kind}-tokens {max(int(seen.tokens * share), fewest)}")
            if objective_named(config.algorithm).reads_prompts():
                fixes.append(f"--max-completion-length {max(int(config.max_completion_length * share), 1)}")
            else:
                fixes.append(f"--max-seq-length {max(int(example.length * share), 2)}")
        else:
            fixes.append("a smaller model")
        held = (
            "both models' weights and the optimizer" if config.reward_model or config.lmbda else "weights and optimizer"
        )
        return InputError(
            f"{example.conversation.where} ({example.length:,} tokens) needs about {least:g} GB even alone, of which "
            f"{self.footprint.resident / device.GB:.3g} GB is {held}; the limit is "
            f"{self.budget / device.GB:.4g} GB. Try {', '.join(fixes[:-1])} or {fixes[-1]}."
        )


def enough_gb(size: int) -> float:
    """Returns a size in gigabytes, rounded up for a message."""
    digits = 2 if size > device.GB else 4
    return math.ceil(size / device.GB * 10**digits) / 10**digits


def largest_rows(examples: Sequence[Example]) -> list[int]:
    return [row for (row,) in largest(examples, [[row] for row in range(len(examples))])]


def largest(examples: Sequence[Example], groups: list[list[int]]) -> list[list[int]]:
    """Returns the groups of rows that may need the most memory, judged by tokens, by targets and by pixels."""
    measures = (
        [sum(sequence.length for sequence in example.sequences) for example in examples],
        [example.targets for example in examples],
        [max((i.geometry.crops[0].width * i.geometry.crops[0].height for i in e.images), default=0) for e in examples],
    )
    found = {}
    for sizes in measures:
        for group in heapq.nlargest(CANDIDATES, groups, key=lambda group: sum(sizes[row] for row in group)):
            found[tuple(group)] = group
    return list(found.values())
