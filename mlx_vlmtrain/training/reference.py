"""Computes, once, the log-probabilities of every answer under a reference model that does not train, as in DPO."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..data.example import Example
from ..errors import InputError, RowError
from ..inference.engine import Engine
from ..loader import ModelSpec, build_lazy, describe, load_model
from ..memory.footprint import Footprint
from ..memory.planning import MemoryPlan
from ..objectives.base import sequence_logprobs
from ..system.console import progress

ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class Reference:
    examples: Sequence[Example]  # as the reference sees them
    memory: MemoryPlan
    spec: ModelSpec | None = None  # None for the model in training: before its first update, it needs no copy

    def log_probabilities(self, policy: Engine, indices: Sequence[int], first_held_out: int) -> mx.array:
        """Returns `empty_table` with these rows filled in. Another model is in memory only during this call."""
        engine = load_model(self.spec).engine.for_inference(policy.store) if self.spec else policy
        table = empty_table(self.examples)
        # Each row is computed as its loss will be, so that DPO's loss starts at exactly ln 2.
        plans = [(self.memory, indices)]
        if self.memory.freeze_prefixes:
            plans = [(self.memory, [index for index in indices if index < first_held_out])]
            plans.append((self.memory.as_served(), [index for index in indices if index >= first_held_out]))
        with progress(total=len(indices), desc="Reference", unit="row", leave=False) as bar:
            for memory, own in plans:
                for micro_batch, output in engine.infer_each(
                    memory.split_for_inference(self.examples, own, ROWS_AT_ONCE)
                ):
                    values = iter(np.array(sequence_logprobs(output)))
                    for index, example in zip(micro_batch.indices, micro_batch.examples):
                        table[index, : len(example.sequences)] = [next(values) for _ in example.sequences]
                    bar.update(len(micro_batch.indices))
        return mx.array(table)


def empty_table(examples: Sequence[Example]) -> np.ndarray:
    """Returns zeros with a place for each sequence of each example, which for pairs is (examples, 2)."""
    return np.zeros((len(examples), max(len(example.sequences) for example in examples)), np.float32)


def other_reference(config: TrainConfig, policy: ModelSpec, examples: Sequence[Example], in_use: int) -> Reference:
    """Plans for --reference-model, which has its own template and processors. The policy holds `in_use` bytes."""
    spec = describe(config.reference_model, dtype=config.dtype, max_seq_length=config.max_seq_length)
    pretrained = spec.pretrained
    spec = spec.with_settings(
        max_image_tokens=max(policy.max_image_tokens, pretrained.image_processor.fewest_image_tokens),
        video_fps=config.video_fps,
        max_video_tokens=config.max_video_tokens,
        quantization_bits=None if pretrained.quantization() else config.quantization_bits,
    )
    theirs = []
    for example in examples:
        where, infos = example.conversation.where, {image.source: image.info for image in example.images}
        try:
            built = spec.example_builder.encode(example.conversation, infos).example
        except RowError as error:
            raise InputError(f"{where}, as --reference-model {pretrained.name} sees it: {error}") from None
        theirs.append(built.with_views([image.view for image in example.images]))
        own, other = _target_tokens(policy, example), _target_tokens(spec, theirs[-1])
        if own != other:
            raise InputError(
                f"{where}: {policy.pretrained.name} makes the target tokens {own[:12]} of its answers, and "
                f"--reference-model {pretrained.name} makes {other[:12]}. DPO compares their probabilities of the "
                "same tokens, so use a reference with the same tokenizer and chat template."
            )
    footprint = Footprint(build_lazy(spec))
    footprint.resident += in_use
    return Reference(
        theirs, MemoryPlan(footprint, pretrained.image_processor, theirs, replace(config, fast=False)), spec
    )


def _target_tokens(spec: ModelSpec, example: Example) -> list[str | None]:
    vocabulary = spec.example_builder.renderer.vocabulary
    return [vocabulary.token(i) for sequence in example.sequences for i in sequence.ids[sequence.is_target].tolist()]
