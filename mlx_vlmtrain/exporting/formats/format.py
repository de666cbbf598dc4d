"""What a format must provide. The defaults are those of a fused model that this project can load again."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...adapters.adapter_file import AdapterFiles
from ...adapters.tuning import Tuning
from ...data.example import Example
from ...loader import ModelSpec, describe, load_model
from ...models.network import Network
from ..probe import probe_logits
from ..processor import write_processor
from ..weights import Precision


class Format(ABC):
    """Making one needs no weights, and refuses what it cannot write."""

    reader: str  # the program that it is for
    library: str  # as the Hub names that
    language = "python"  # of `usage`
    is_fused = True
    can_quantize = False

    def __init__(self, spec: ModelSpec, files: AdapterFiles, bits: int | None, dtype: str | None) -> None:
        self.spec, self.pretrained, self.files, self.bits = spec, spec.pretrained, files, bits
        self.precision = Precision.of(spec.pretrained, dtype or spec.record.dtype)

    @property
    def description(self) -> str:
        return f"a fused {f'{self.bits}-bit' if self.bits else self.precision.name} model for {self.reader}"

    @property
    def runs_in_ollama(self) -> bool:
        return False

    @property
    def warnings(self) -> list[str]:
        return []

    @abstractmethod
    def usage(self, name: str, base: str) -> str:
        """For the model card."""

    def write_settings(self, folder: Path) -> None:
        write_processor(folder, self.pretrained, self.files.record.max_image_tokens)

    @abstractmethod
    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        """If the writer does not hold the network, each weight is freed as its fused form is made."""

    def exported_logits(self, folder: Path, probe: Example) -> np.ndarray:
        return probe_logits(load_model(describe(folder, max_image_tokens=self.spec.record.max_image_tokens)), probe)

    def control_logits(self, tuning: Tuning, probe: Example) -> np.ndarray | None:
        """Of the base, quantized as the export is, if it is."""
        return None
