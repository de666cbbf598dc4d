"""A fused model for transformers, under the published names."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...adapters.tuning import Tuning
from ...models.network import Network
from ...system.files import write_json
from ..gguf.prompts import write_modelfile
from ..gguf.recipes import ollama_format
from ..model_config import transformers_config
from ..weights import model_tensors, write_shards
from .format import Format

_USAGE = """\
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained({name!r})
processor = AutoProcessor.from_pretrained({name!r})"""


class Transformers(Format):
    reader = library = "transformers"

    @property
    def runs_in_ollama(self) -> bool:
        return ollama_format(self.pretrained) == "hf"

    def usage(self, name: str, base: str) -> str:
        return _USAGE.format(name=name)

    def write_settings(self, folder: Path) -> None:
        super().write_settings(folder)
        if self.runs_in_ollama:
            write_modelfile(folder, self.pretrained, self.spec.record, ["."])

    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        tied = "lm_head" not in network
        write_json(folder / "config.json", transformers_config(self.pretrained, self.precision.name, tied))
        tensors = model_tensors(network, self.pretrained.family, "hub", self.precision, None, copy_head=False)
        return partial(write_shards, folder, tensors, "pt")
