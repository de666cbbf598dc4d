"""A fused model for llama.cpp: the decoder, the vision side, and a Modelfile."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ...adapters.adapter_file import AdapterFiles
from ...adapters.tuning import Tuning, adapters, without_adapters
from ...data.example import Example
from ...loader import ModelSpec, load_model
from ...models.network import Network
from ...models.pretrained.weights import linears
from ...models.tensors import Tensors, from_ours
from ...system.own_files import GGUF_FILE, GGUF_VISION_FILE
from ..gguf.files import KINDS, kind_for, round_as_written, write_file
from ..gguf.prompts import jinja_template, write_modelfile
from ..gguf.recipe import VISION_SIDE, Keys
from ..gguf.recipes import ollama_format, recipe_for
from ..probe import probe_logits
from ..weights import fused_tensors
from .format import Format


class Gguf(Format):
    reader, library, language = "llama.cpp", "gguf", "sh"
    can_quantize = True

    def __init__(self, spec: ModelSpec, files: AdapterFiles, bits: int | None, dtype: str | None) -> None:
        super().__init__(spec, files, bits, dtype)
        self._recipe = recipe = recipe_for(self.pretrained)
        self._keys = _under(recipe.architecture, recipe.decoder_keys())
        self._keys |= _under("tokenizer.ggml", recipe.vocabulary_keys())
        self._keys["tokenizer.chat_template"] = jinja_template(self.pretrained, spec.record, recipe.around_image)
        self._vision_keys = {"general.type": "mmproj"} | _under("clip", recipe.clip_keys())
        self._vision_keys |= _under("clip.vision", recipe.vision_keys(spec.max_image_tokens))

    @property
    def runs_in_ollama(self) -> bool:
        return ollama_format(self.pretrained) == "gguf"

    @property
    def warnings(self) -> list[str]:
        if self.runs_in_ollama:
            return list(self._recipe.warnings)
        fix = "For Ollama, use --format hf." if ollama_format(self.pretrained) else "Serve it with llama-server."
        return [
            "llama.cpp runs this export, but Ollama 0.24 misreads pictures for most families in this form, or fails "
            f"to load them, and is not known to run {self.pretrained.model_type} rightly. {fix}",
            *self._recipe.warnings,
        ]

    def usage(self, name: str, base: str) -> str:
        flags = self._recipe.image_flags(self.spec.max_image_tokens)
        return (
            f"cd {shlex.quote(name)}\n"
            f"llama-mtmd-cli -m {GGUF_FILE} --mmproj {GGUF_VISION_FILE} --jinja --temp 0 {flags} \\\n"
            "    --image picture.jpg -p 'Describe this.'"
        )

    def write_settings(self, folder: Path) -> None:
        write_modelfile(folder, self.pretrained, self.spec.record, [f"./{GGUF_FILE}", f"./{GGUF_VISION_FILE}"])

    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        fused = sorted(fused_tensors(network).items())
        tensors = {name: from_ours(self.pretrained.family, name, tensor, to_torch=True) for name, tensor in fused}
        return partial(self._write, folder, self._recipe.decoder_tensors(tensors), self._recipe.vision_tensors(tensors))

    def exported_logits(self, folder: Path, probe: Example) -> np.ndarray:
        return self._logits_as_written(self.spec, probe)

    def control_logits(self, tuning: Tuning, probe: Example) -> np.ndarray | None:
        return self._logits_as_written(self.spec.base, probe) if self.bits else None

    def _write(self, folder: Path, decoder: Tensors, vision: Tensors) -> None:
        floats = self.precision.name
        write_file(folder / GGUF_FILE, self._recipe.architecture, self._keys, decoder, KINDS[self.bits or floats])
        write_file(folder / GGUF_VISION_FILE, "clip", self._vision_keys, vision, KINDS[floats])

    def _logits_as_written(self, spec: ModelSpec, probe: Example) -> np.ndarray:
        """Of a network that is given the numbers which its files would hold. We cannot run those themselves."""
        model = load_model(spec)
        network = model.engine.network
        for adapter in adapters(network).values():
            fused = adapter.fused_weight()
            if adapter.linear.quantization:
                adapter.linear.dequantize()
            adapter.linear.weight = fused
        with without_adapters(network):
            for path, linear in linears(network).items():
                bits = None if path.startswith(VISION_SIDE) else self.bits
                is_vocabulary = path in ("lm_head", "decoder.embed_tokens")
                kind = kind_for(linear.dense(), KINDS[bits or self.precision.name], is_vocabulary)
                if not linear.is_sensitive:
                    round_as_written(linear, kind, network.dtype)
            return probe_logits(model, probe)


def _under(prefix: str, keys: Keys) -> Keys:
    return {f"{prefix}.{name}": value for name, value in keys.items()}
