"""This module exports a fused model for mlx-vlm, which may be quantized."""

import json
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters.qat import QatRecipe
from ..adapters.tuning import Tuning
from ..data.example import Example
from ..errors import InputError
from ..kernels.quantized import Quantization
from ..loader import load_model
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import GROUP_SIZE
from ..system.files import write_json
from .format import ExportFormat
from .probe import probe_logits
from .settings import describe_weights, stop_tokens
from .weights import model_tensors, quantize_as_exported, write_shards


class MlxFormat(ExportFormat):
    name, reader, library, language = "mlx", "mlx-vlm", "mlx", "sh"
    can_quantize = True

    def follow(self, recipe: QatRecipe) -> None:
        trained = f"{self.files.folder} was trained with --qat for"
        if self.bits not in (None, recipe.bits):
            raise InputError(
                f"{trained} {recipe.bits} bits, and --quantization-bits is {self.bits}. Leave it out, or train with "
                f"--qat --qat-bits {self.bits}."
            )
        if self.precision.name != recipe.dtype:
            raise InputError(
                f"{trained} weights that are rounded to {recipe.dtype} and then quantized, and in "
                f"{self.precision.name} they would round to other values. Export with --dtype {recipe.dtype}, or "
                f"train with --dtype {self.precision.name}."
            )
        self.bits, self.remark = recipe.bits, "It is quantized exactly as it was in training."

    @property
    def _quantization(self) -> Quantization | None:
        return Quantization(GROUP_SIZE, self.bits) if self.bits else None

    def usage(self, name: str, base: str) -> str:
        return f"python -m mlx_vlm.generate --model {shlex.quote(name)} --image picture.jpg --prompt 'Describe this.'"

    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        pretrained, tied = self.pretrained, "lm_head" not in network
        copy_head = tied and not pretrained.family.mlx_ties_head
        tensors = model_tensors(network, pretrained.family, "mlx", self.precision, self._quantization, copy_head)
        if self.bits and not any(name.endswith(".scales") for name in tensors):
            raise InputError(
                f"No layer in {pretrained.config_file} has a width that is a multiple of {GROUP_SIZE}, so none can be "
                "quantized. Drop --quantization-bits."
            )
        config = mlx_vlm_config(pretrained, self.precision.name, tied and not copy_head, self._quantization)
        config["eos_token_id"] = stop_tokens(pretrained)  # some apps read no generation_config.json
        write_json(folder / "config.json", config)
        return partial(write_shards, folder, tensors, "mlx")

    def control_logits(self, tuning: Tuning, probe: Example) -> np.ndarray | None:
        if self._quantization is None:
            return None
        model = load_model(self.spec.base)
        quantize_as_exported(model.engine.network, tuning, self.precision, self._quantization)
        return probe_logits(model, probe)


def mlx_vlm_config(pretrained: Pretrained, dtype: str, tied: bool, quantization: Quantization | None) -> dict[str, Any]:
    """Returns config.json with every value spelled out, and with RoPE's settings in their older form too.

    mlx-vlm has other defaults than transformers, and silently takes them for what it does not find.
    """
    config = json.loads(pretrained.config.to_json_string(use_diff=False))
    text, vision = config["text_config"], config["vision_config"]
    rope = text["rope_parameters"]
    if "rope_theta" in rope:  # or each kind of layer has its own
        is_plain = rope["rope_type"] == "default" and "mrope_section" not in rope
        text["rope_theta"] = rope["rope_theta"]
        text["rope_scaling"] = None if is_plain else rope | {"type": rope["rope_type"]}
    pretrained.family.for_export(config, "mlx")
    if pretrained.family.mlx_config_is_flat:
        config = config.pop("text_config") | config
    vision["model_type"] = pretrained.family.mlx_vision_types.get(vision["model_type"], vision["model_type"])
    config = describe_weights(config, dtype, tied)
    if quantization:
        config["quantization"] = config["quantization_config"] = quantization._asdict()
    return config
