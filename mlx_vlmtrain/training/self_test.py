"""Compares the default device with the CPU, on a tiny random model of each family."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map_with_path
from PIL import Image

from ..adapters.tuning import apply_tuning, choose_tuning
from ..config import TrainConfig
from ..data.conversation import Conversation, Place
from ..data.example import Example, PlacedImage, TokenSequence
from ..data.image_processor import ImageProcessor
from ..inference.engine import Engine
from ..inference.sampler import StoppingCriteria
from ..kernels import device
from ..media.images import image_source
from ..media.opening import inspect_image
from ..memory.footprint import Footprint
from ..memory.planning import MemoryPlan
from ..models.families.registry import FAMILIES
from ..models.family import Family, ImageSettings
from ..models.layers.basic import Quantization
from ..models.pretrained.weights import GROUP_SIZE, cast_network, is_quantized_with_decoder, linears
from ..objectives.base import Datum
from ..objectives.sft import SFTLoss
from ..system.console import say
from .distributed import ProcessGroup
from .learner import Learner, Loss
from .loss_terms import LossTerms

VOCABULARY, IMAGE_TOKEN = 128, 127
# Metal picks kernels by head size, so the heads have a real one.
TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.1}  # relative to the CPU's float32 result


class Case(NamedTuple):
    dtype: str
    checkpointing: bool = False
    bits: int | None = None

    def __str__(self) -> str:
        return self.dtype + (", recomputed" if self.checkpointing else "") + (f", {self.bits}-bit" if self.bits else "")


CASES = (Case("float32", checkpointing=True), Case("bfloat16"), Case("float16", bits=4))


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
        return f"{'ok    ' if self.passed else 'FAILED'} {self.family:<14}{self.case!s:<21}{errors}"


def self_test() -> list[SelfTestResult]:
    """Compares this device with the CPU on a tiny model of each family. Each result has `passed`, and prints."""
    caveat = "" if device.on_gpu() else " There is no GPU, so this tests little."
    say(f"Comparing {device.name()} with the CPU.{caveat}")
    return [_compare(family, case) for family in FAMILIES for case in (CASES if device.on_gpu() else CASES[:1])]


def _compare(family: Family, case: Case) -> SelfTestResult:
    default = mx.default_device()
    try:
        mx.set_default_device(mx.Device(mx.cpu))
        expected = _results(family, Case("float32", bits=case.bits))
    finally:
        mx.set_default_device(default)
    try:
        found = _results(family, case)
    except (RuntimeError, ValueError) as error:  # a kernel that refuses is a finding, not a crash
        return SelfTestResult(family.model_types[0], case, {}, str(error))
    errors = {name: float(np.linalg.norm(found[name] - x) / np.linalg.norm(x)) for name, x in expected.items()}
    return SelfTestResult(family.model_types[0], case, errors)


def _results(family: Family, case: Case) -> dict[str, np.ndarray]:
    from transformers import AutoConfig

    sizes = family.debug_size
    text = {**TEXT, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, **sizes.text}
    config = AutoConfig.for_model(
        family.model_types[0], text_config=text, vision_config={**sizes.vision}, **sizes.other
    )
    image_processor, network = (
        family.image_processor(config, ImageSettings({**sizes.images}, "", "")),
        family.network(config),
    )
    random = np.random.default_rng(0)

    def drawn(name: str, like: mx.array) -> mx.array:
        for ending, value in sizes.fixed_weights.items():
            if name.endswith(ending):
                return mx.full(like.shape, value)
        spread = (like.size / like.shape[0]) ** -0.5 if like.ndim > 1 else 0.5
        return mx.array(random.normal(0, spread, like.shape).astype(np.float32))

    network.update(tree_map_with_path(drawn, network.parameters()))
    for path, linear in linears(network).items():
        if case.bits and is_quantized_with_decoder(path, linear, Quantization(GROUP_SIZE, case.bits)):
            linear.quantize(Quantization(GROUP_SIZE, case.bits))  # before the cast, so that both sides round alike
    cast_network(network, family, getattr(mx, case.dtype))
    settings = TrainConfig(train_projector=True, train_vision=True, lora_alpha=0.8, weight_decay=0.1, grad_clip=0)
    apply_tuning(network, choose_tuning(settings, family, network))
    network.update(tree_map_with_path(drawn, network.trainable_parameters()))

    examples = _examples(image_processor, random)
    engine = Engine(network, image_processor, StoppingCriteria(frozenset(), 0))
    memory = MemoryPlan(Footprint(network), image_processor, examples, settings)
    memory.gradient_checkpointing = case.checkpointing
    learner = Learner(engine, Loss(SFTLoss(settings), LossTerms([])), memory, ProcessGroup(0), settings)
    validation = np.concatenate([np.array(values) for values in engine.log_probabilities([engine.pack(examples)])])
    gradients = learner.gradients([Datum(example) for example in examples])
    found = {"loss": np.array(gradients.means["loss"]), "gradients": _joined(gradients.sums), "validation": validation}
    learner.apply(gradients, dict.fromkeys(("main", "projector", "tower"), 1e-3))
    return found | {"update": _joined(learner.parameters())}


def _joined(tensors: dict[str, mx.array]) -> np.ndarray:
    return np.concatenate([np.array(tensors[name]).ravel() for name in sorted(tensors)])


def _examples(image_processor: ImageProcessor, random: np.random.Generator) -> list[Example]:
    """Returns rows with no image, one and two, with a shared prefix, and with short and long answers."""

    def picture(width: int, height: int) -> PlacedImage:
        source = image_source(Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)))
        return PlacedImage(source, inspect_image(source), image_processor.geometry(width, height, 16))

    def example(images: list[PlacedImage], answer: int) -> Example:
        runs = [run for image in images for run in image.geometry.runs]
        ids = [1, *[IMAGE_TOKEN, 2] * len(runs), *range(3, 8), *random.integers(IMAGE_TOKEN, size=answer)]
        length = len(ids) + sum(runs) - len(runs)
        is_target = np.arange(len(ids)) >= len(ids) - answer
        sequence = TokenSequence(np.array(ids, np.int32), is_target, IMAGE_TOKEN, tuple(images), length, answer)
        return Example(Conversation(Place("the self-test"), ()), (sequence,))

    wide, tall = picture(140, 84), picture(40, 70)
    return [example([], 2), example([wide], 12), example([wide], 3), example([tall, wide], 1)]
