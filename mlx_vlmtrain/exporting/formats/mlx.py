"""A fused model for mlx-vlm, which may be quantized."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ...adapters.tuning import Tuning
from ...data.example import Example
from ...errors import InputError
from ...loader import load_model
from ...models.layers.basic import Quantization
from ...models.network import Network
from ...models.pretrained.weights import GROUP_SIZE
from ...system.files import write_json
from ..model_config import mlx_vlm_config
from ..probe import probe_logits
from ..processor import stop_tokens
from ..weights import model_tensors, quantize_as_exported, write_shards
from .format import Format


class MlxVlm(Format):
    reader, library, language = "mlx-vlm", "mlx", "sh"
    can_quantize = True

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
