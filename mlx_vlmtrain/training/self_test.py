"""Compares the default device with the CPU, by training and generating with a tiny random model of each family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..adapters.qat import QatRecipe, apply_qat
from ..config import TrainConfig
from ..data.example import Example, PlacedImage
from ..inference.sampler import SamplingParams
from ..kernels import device
from ..models.families.registry import FAMILIES
from ..models.family import Family
from ..objectives.base import Datum
from ..system.console import progress, say
from .debug_model import IMAGE_TOKEN, RATES, VOCABULARY, DebugModel, example_of

TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.1}  # relative to the CPU's float32 result
QUESTION, GENERATED = range(3, 8), 6  # the tokens of every question, and how many are drawn for each answer
# Metal's backward pass takes attention in tiles of 1,024 tokens. The picture has 1,088 of Qwen's patches.
LONG_QUESTION, LONG_ANSWER, LARGE_PICTURE = 200, 1050, (476, 448, 272)


class Case(NamedTuple):
    dtype: str
    checkpointing: bool = False
    bits: int | None = None
    fast: bool = False  # the pictures' prefixes are frozen
    head_width: int | None = None  # of the decoder, if not 64
    long: bool = False
    qat: bool = False

    def __str__(self) -> str:
        parts = [self.dtype, self.checkpointing and "recomputed", self.bits and f"{self.bits}-bit"]
        parts += [self.fast and "--fast", self.head_width and f"heads of {self.head_width}", self.long and "long"]
        parts += [self.qat and "--qat"]
        return ", ".join(str(part) for part in parts if part)


CASES = (Case("float32", checkpointing=True), Case("bfloat16"), Case("float16", bits=4), Case("bfloat16", fast=True))
# These have the published models' heads, for which Metal has other kernels. Qwen2-VL's tower always has heads of 80.
PUBLISHED_SHAPES = (
    ("qwen2_vl", Case("float32", head_width=128, long=True)),
    ("qwen2_vl", Case("float32", head_width=128, long=True, fast=True)),
    ("gemma3", Case("float32", head_width=256, long=True)),
    ("qwen3_5", Case("float32", head_width=256, fast=True)),
)
# Two devices may round a few weights to neighbouring steps. In 8 bits, that stays within the tolerance.
QAT = ("qwen2_vl", Case("float32", qat=True))


@dataclass(frozen=True)
class SelfTestResult:
    """Holds one family's relative errors in one case. `passed` tells whether they are within the tolerance."""

    family: str
    case: Case
    errors: dict[str, float]
    failure: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure and all(error <= TOLERANCES[self.case.dtype] for error in self.errors.values())

    def __str__(self) -> str:
        errors = self.failure or "off by " + ", ".join(f"{error:.0e} ({name})" for name, error in self.errors.items())
        return f"{'ok    ' if self.passed else 'FAILED'} {self.family:<14}{self.case!s:<20} {errors}"


def self_test() -> list[SelfTestResult]:
    """Compares this device with the CPU on a tiny model of each family. Each result has `passed`, and prints."""
    caveat = "" if device.on_gpu() else " There is no GPU, so this tests little."
    say(f"Comparing {device.name()} with the CPU.{caveat}")
    return [_compare(family, case) for family, case in progress(_trials(), unit=" cases", leave=False)]


def _trials() -> list[tuple[Family, Case]]:
    """Returns what to compare. A CPU computes in float32 alone."""
    shapes = [*PUBLISHED_SHAPES, *((name, case._replace(dtype="bfloat16")) for name, case in PUBLISHED_SHAPES), QAT]
    trials = [(family, case) for family in FAMILIES for case in CASES]
    trials += [(family, case) for name, case in shapes for family in FAMILIES if name in family.model_types]
    return [(family, case) for family, case in trials if device.on_gpu() or case.dtype == "float32"]


def _compare(family: Family, case: Case) -> SelfTestResult:
    try:
        trial = _Trial(family, case)
        answers, log_probabilities = trial.generated()
        found = {"generation": log_probabilities} | trial.trained()
    except (RuntimeError, ValueError) as error:  # a kernel that refuses is a finding, not a crash
        return SelfTestResult(family.model_types[0], case, {}, str(error))
    default = mx.default_device()
    try:
        mx.set_default_device(mx.Device(mx.cpu))
        trial = _Trial(family, case._replace(dtype="float32", checkpointing=False))
        # Rounding can make two devices draw other tokens, so the CPU scores the ones that were drawn.
        expected = {"generation": trial.scored(answers)} | trial.trained()
    finally:
        mx.set_default_device(default)
    errors = {name: float(np.linalg.norm(found[name] - x) / np.linalg.norm(x)) for name, x in expected.items()}
    return SelfTestResult(family.model_types[0], case, errors)


class _Trial:
    """Runs one case on the default device, through the engine and the learner that a run uses."""

    def __init__(self, family: Family, case: Case) -> None:
        settings = TrainConfig(quantization_bits=case.bits, lora_alpha=0.8, weight_decay=0.1, grad_clip=0)
        settings = replace(settings, fast=case.fast, train_projector=not case.fast, train_vision=not case.fast)
        widths = {"head_dim": case.head_width} if case.head_width else {}
        model = DebugModel(family, settings, getattr(mx, case.dtype), widths)
        if case.qat:
            apply_qat(model.engine.network, family, QatRecipe(8, dtype=case.dtype))
        self._case, self._model = case, model
        wide, tall = model.picture(140, 84), model.picture(40, 70)
        # The rows have no picture, one and two, a shared prefix, and short and long answers.
        self._prompts: list[tuple[list[PlacedImage], Sequence[int]]] = [
            (images, QUESTION) for images in ([], [wide], [wide], [tall, wide])
        ]
        lengths = [2, 12, 3, 1]
        if case.long:
            self._prompts.append(([model.picture(*LARGE_PICTURE)], model.tokens(LONG_QUESTION)))
            lengths.append(LONG_ANSWER)
        self._answers = [model.tokens(length) for length in lengths]

    def generated(self) -> tuple[list[list[int]], np.ndarray]:
        """Answers the prompts, more of them than run at once. It returns the tokens and their log-probabilities."""
        prompts = [example_of(*prompt, ()).sequences[0] for prompt in self._prompts]
        allowed = np.arange(VOCABULARY) != IMAGE_TOKEN
        params = SamplingParams(GENERATED, temperature=1, max_num_seqs=3, allowed=allowed, plain_steps=2)
        answers = sorted(self._model.engine.for_inference().complete(prompts, params))
        return [answer.tokens for answer in answers], np.concatenate([answer.log_probabilities for answer in answers])

    def scored(self, answers: list[list[int]]) -> np.ndarray:
        """Returns the log-probabilities that `generated` should give these answers, from passes with no KV cache."""
        engine = self._model.engine.for_inference()
        logits = mx.concatenate([engine.logits(example) for example in self._examples(answers)])[:, :IMAGE_TOKEN]
        tokens = np.concatenate(answers)
        return np.array(logits - mx.logsumexp(logits, axis=1, keepdims=True))[np.arange(len(tokens)), tokens]

    def trained(self) -> dict[str, np.ndarray]:
        """Validates, and then makes one update."""
        engine, examples = self._model.engine, self._examples(self._answers)
        learner = self._model.learner(examples, self._case.checkpointing)
        validation = np.concatenate([np.array(own) for own in engine.log_probabilities([engine.pack(examples)])])
        gradients = learner.gradients([Datum(example) for example in examples])
        found = {"loss": np.array(gradients.means["loss"]), "gradients": _joined(gradients.sums)}
        learner.apply(gradients, RATES)
        return found | {"validation": validation, "update": _joined(learner.parameters())}

    def _examples(self, answers: list[list[int]]) -> list[Example]:
        return [example_of(*prompt, answer) for prompt, answer in zip(self._prompts, answers, strict=True)]


def _joined(tensors: dict[str, mx.array]) -> np.ndarray:
    return np.concatenate([np.array(tensors[name]).ravel() for name in sorted(tensors)])
