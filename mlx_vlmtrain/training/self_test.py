"""Compare the default device with the CPU on a tiny random model of each family."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from PIL import Image

from .. import device
from ..adapters.tuning import Tuning, apply_tuning, choose_modules
from ..data.collate import Batch, pack
from ..data.example import PlacedImage, TokenSequence
from ..data.images import ImageInfo, image_source
from ..data.layout import Layout
from ..models.family import Family, ImageSettings
from ..models.head import target_losses
from ..models.registry import FAMILIES

VOCABULARY, IMAGE_TOKEN = 128, 127
# Metal picks kernels by head size, so the heads have a real one.
TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # relative to the CPU's float32 result


@dataclass(frozen=True)
class Comparison:
    family: str
    dtype: str
    loss_error: float
    gradient_error: float
    failure: str = ""

    @property
    def passed(self) -> bool:
        return all(error <= TOLERANCES[self.dtype] for error in (self.loss_error, self.gradient_error))

    def __str__(self) -> str:
        errors = self.failure or f"loss differs by {self.loss_error:.1e}, gradients by {self.gradient_error:.1e}"
        return f"{'ok    ' if self.passed else 'FAILED'} {self.family:<11}{self.dtype:<9}{errors}"


def self_test() -> list[Comparison]:
    results, default = [], mx.default_device()
    for family in FAMILIES:
        try:
            mx.set_default_device(mx.Device(mx.cpu))
            loss, gradient = _loss_and_gradient(family, mx.float32, recompute=False)
        finally:
            mx.set_default_device(default)
        for dtype in TOLERANCES if device.on_gpu() else ["float32"]:
            try:
                own_loss, own = _loss_and_gradient(family, getattr(mx, dtype), recompute=True)
            except (RuntimeError, ValueError) as error:  # a kernel that refuses is a finding, not a crash
                results.append(Comparison(family.model_types[0], dtype, np.inf, np.inf, str(error)))
                continue
            errors = abs(own_loss / loss - 1), float(np.linalg.norm(own - gradient) / np.linalg.norm(gradient))
            results.append(Comparison(family.model_types[0], dtype, *errors))
    return results


def _loss_and_gradient(family: Family, dtype: mx.Dtype, recompute: bool) -> tuple[float, np.ndarray]:
    from transformers import AutoConfig

    sizes = family.debug_size
    text = {**TEXT, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, **sizes.text}
    config = AutoConfig.for_model(
        family.model_types[0], text_config=text, vision_config={**sizes.vision}, **sizes.other
    )
    layout, network = family.layout(config, ImageSettings({**sizes.images}, "", "")), family.network(config)
    random = np.random.default_rng(0)

    def drawn(like: mx.array) -> mx.array:
        spread = (like.size / like.shape[0]) ** -0.5 if like.ndim > 1 else 0.5
        return mx.array(random.normal(0, spread, like.shape).astype(np.float32))

    network.update(tree_map(drawn, network.parameters()))
    network.dtype = dtype
    network.set_dtype(dtype)
    apply_tuning(network, Tuning("lora", 8, 0.1, 0, *choose_modules(network, family, "lora", (), True, True)))
    network.update(tree_map(drawn, network.trainable_parameters()))
    network.train().set_recompute(recompute)
    batch = _batch(layout, dtype, random)
    loss, gradients = nn.value_and_grad(network, lambda: target_losses(network.head, network(batch), batch).mean())()
    mx.eval(loss, gradients)
    return float(loss), np.concatenate([np.array(gradient).ravel() for _, gradient in tree_flatten(gradients)])


def _batch(layout: Layout, dtype: mx.Dtype, random: Any) -> Batch:
    """Rows with no image, one and two, with a shared prefix, and with short and long answers."""
    pictures, placed = {}, []
    for name, (width, height) in {"wide": (140, 84), "tall": (40, 70)}.items():
        pictures[name] = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        placed.append(
            PlacedImage(image_source(name), ImageInfo(name, width, height), layout.geometry(width, height, 16))
        )

    def sequence(images: list[PlacedImage], answer: int) -> TokenSequence:
        crops = [crop for image in images for crop in image.geometry.crops]
        ids = [1, *[IMAGE_TOKEN, 2] * len(crops), *range(3, 8), *random.integers(IMAGE_TOKEN, size=answer)]
        length = len(ids) + sum(crop.tokens - 1 for crop in crops)
        is_target = np.arange(len(ids)) >= len(ids) - answer
        return TokenSequence(np.array(ids, np.int32), is_target, IMAGE_TOKEN, tuple(images), length, answer)

    packing = pack(
        [sequence([], 2), sequence(placed[:1], 12), sequence(placed[:1], 3), sequence(placed[::-1], 1)], layout, True
    )
    crops = [crop for image in packing.images for crop in layout.pixels(pictures[image.info.digest], image.geometry)]
    return Batch(packing, [mx.array(crop).astype(dtype) for crop in crops], "pixels")
