"""This module defines what every export format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..adapters.adapter_file import AdapterFiles, write_export_metadata
from ..adapters.qat import QatRecipe
from ..adapters.tuning import Tuning
from ..config import DEFAULT_MAX_VIDEO_TOKENS
from ..data.example import Example
from ..loader import ModelSpec, describe, load_model
from ..models.network import Network
from ..runs.adapters import run_of
from ..runs.rows import trained_on
from .probe import probe_logits
from .settings import write_processor
from .weights import Precision


class ExportFormat(ABC):
    """Writes one format. The defaults are those of a fused model that this project can load again.

    Its constructor needs no weights, and refuses a model that it cannot write.
    """

    name: str  # as --format has it
    reader: str  # the program that it is for
    library: str  # that program's library_name on the Hub
    language = "python"  # the language that `usage` is written in
    is_fused = True
    can_quantize = False
    remark = ""  # explains a choice that was made for the user

    def __init__(self, spec: ModelSpec, files: AdapterFiles, bits: int | None, dtype: str | None) -> None:
        self.spec, self.pretrained, self.files, self.bits = spec, spec.pretrained, files, bits
        self.precision = Precision.of(spec.pretrained, dtype or spec.metadata.dtype)
        if files.qat:
            self.follow(files.qat)

    def follow(self, recipe: QatRecipe) -> None:
        """Makes this the export of the quantized model that --qat trained, or refuses if it cannot be."""
        self.remark = (
            f"It holds the {recipe.bits}-bit values that were trained, unpacked and rounded to {self.precision.name}. "
            "Any other quantizer would round them again."
        )

    @property
    def description(self) -> str:
        return f"a fused {f'{self.bits}-bit' if self.bits else self.precision.name} model for {self.reader}"

    @property
    def ollama_versions(self) -> str:
        """Names the versions of Ollama that run this export, if any do."""
        return ""

    @property
    def warnings(self) -> list[str]:
        return []

    @abstractmethod
    def usage(self, name: str, base: str) -> str:
        """Returns the code that loads the export, for the model card."""

    def write_settings(self, folder: Path) -> None:
        """Writes the files that need no weights: the tokenizer, the template and the processors' settings."""
        metadata = self.files.metadata
        write_processor(folder, self.pretrained, metadata, self._has_videos())
        write_export_metadata(folder, replace(metadata, base_digest=None, dtype=None) if self.is_fused else metadata)
        replace(trained_on(self.spec), originals={}).save(folder)  # an export is shared, so it has digests alone

    @abstractmethod
    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        """Returns a function that writes the weights.

        If that function holds no reference to the network, each weight is freed as its fused form is written.
        """

    def exported_logits(self, folder: Path, probe: Example) -> np.ndarray:
        """Returns the logits that the written export gives on the probe."""
        settings = {"max_image_tokens": self.spec.metadata.max_image_tokens, "dtype": self.precision.name}
        return probe_logits(load_model(describe(folder, **settings)), probe)

    def control_logits(self, tuning: Tuning, probe: Example) -> np.ndarray | None:
        """Returns the probe's logits from the base quantized as the export is, or None if it is not."""
        return None

    def _has_videos(self) -> bool:
        metadata, run = self.files.metadata, run_of(self.files.folder)
        has_own_budget = metadata.video_fps or metadata.max_video_tokens not in (None, DEFAULT_MAX_VIDEO_TOKENS)
        takes_videos = self.pretrained.model_type in self.pretrained.family.video_processor
        return takes_videos and bool(has_own_budget or (run and run[1].summary.get("videos")))
