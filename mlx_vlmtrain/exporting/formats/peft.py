"""A float32 adapter for PEFT."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...adapters.adapter_file import AdapterFiles, find_adapter
from ...adapters.tuning import Tuning
from ...data.example import Example
from ...loader import ModelSpec, load_model
from ...models.network import Network
from ..peft_adapter import no_adapter_error, write_peft
from ..probe import probe_logits
from .format import Format

_USAGE = """\
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

base = AutoModelForImageTextToText.from_pretrained({base!r})
model = PeftModel.from_pretrained(base, {name!r})
processor = AutoProcessor.from_pretrained({name!r})"""


class Peft(Format):
    reader, library = "PEFT", "peft"
    is_fused = False

    def __init__(self, spec: ModelSpec, files: AdapterFiles, bits: int | None, dtype: str | None) -> None:
        if files.config.get("fine_tune_type") == "full":
            raise no_adapter_error(files.weights_file)
        super().__init__(spec, files, bits, dtype)

    @property
    def description(self) -> str:
        return "an adapter for PEFT"

    @property
    def warnings(self) -> list[str]:
        fix = "--format hf keeps the weights that training saw."
        if self.pretrained.quantization():
            return [
                f"{self.pretrained.name} is quantized for MLX, and PEFT cannot load it. Put the adapter on the "
                f"original model, where its answers will differ somewhat. {fix}"
            ]
        if bits := self.files.record.quantization_bits:
            return [
                f"The adapter was trained on {bits}-bit weights, and PEFT will put it on float ones; the probe shows "
                f"the difference. {fix}"
            ]
        return []

    def usage(self, name: str, base: str) -> str:
        return _USAGE.format(name=name, base=base)

    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        return partial(write_peft, folder, self.pretrained, network, tuning, self.files.weights_file)

    def exported_logits(self, folder: Path, probe: Example) -> np.ndarray:
        unquantized = self.spec.with_settings(quantization_bits=None)  # as PEFT will have it
        return probe_logits(load_model(replace(unquantized, adapter=find_adapter(folder))), probe)
