"""This module exports a float32 adapter as PEFT saves one. Modules that were trained whole go in `modules_to_save`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..adapters.adapter_file import CONFIG_FILE, AdapterFiles, find_adapter, save_tensors
from ..adapters.adapter_loading import ADAPTER_TENSORS
from ..adapters.lora import ExpertLoRA
from ..adapters.peft_format import to_peft
from ..adapters.qat import QatRecipe
from ..adapters.tuning import Tuning, adapters
from ..data.example import Example
from ..errors import InputError
from ..loader import ModelSpec, load_model
from ..models.family import Family
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.tensors import from_ours
from ..system.files import PEFT_WEIGHTS_FILE, write_json
from .format import ExportFormat
from .probe import probe_logits
from .weights import fused_tensors

_USAGE = """\
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

base = AutoModelForImageTextToText.from_pretrained({base!r})
model = PeftModel.from_pretrained(base, {name!r})
processor = AutoProcessor.from_pretrained({name!r})"""


class PeftFormat(ExportFormat):
    name, reader, library = "peft", "PEFT", "peft"
    is_fused = False

    def __init__(self, spec: ModelSpec, files: AdapterFiles, bits: int | None, dtype: str | None) -> None:
        if files.config.get("fine_tune_type") == "full":
            raise no_adapter_error(files.weights_file)
        super().__init__(spec, files, bits, dtype)

    def follow(self, recipe: QatRecipe) -> None:
        raise InputError(
            f"{self.files.folder} was trained with --qat, so its model is the merged weights in {recipe.bits} bits. "
            "PEFT would add it to float weights, which is a model that was never trained or scored. Use --format mlx, "
            "or --format hf for transformers."
        )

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
        if bits := self.files.metadata.quantization_bits:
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


def no_adapter_error(file: Path) -> InputError:
    return InputError(
        f"{file} holds fully tuned weights and no low-rank adapter, so PEFT has no form for it. "
        "Use --format hf or --format mlx."
    )


def write_peft(folder: Path, pretrained: Pretrained, network: Network, tuning: Tuning, source: Path) -> None:
    """Writes the adapter's weights and config. `source` is the adapter's own file, for error messages."""
    family = pretrained.family
    if any(isinstance(adapter, ExpertLoRA) for adapter in adapters(network).values()):
        raise InputError(
            f"{source} has adapters on experts, with one each for gate and up where PEFT has one for both. "
            "Use --format hf or --format mlx, which fuse them."
        )
    modules = {family.their_name(path, "transformers") for path in _whole_modules(network, family, tuning)}
    whole = sorted(name for name in modules if not name.startswith(tuple(f"{other}." for other in modules)))
    inside = tuple(f"{name}." for name in whole)

    # PEFT cannot put an adapter inside a module that it saves whole, so such an adapter is fused into it.
    tensors = {}
    for name, tensor in family.to_files(fused_tensors(network), "transformers").items():
        theirs = family.their_name(name, "transformers")
        if theirs.startswith(inside):
            tensors[theirs] = from_ours(family, name, tensor, to_torch=True)
    embedding = family.their_name("decoder.embed_tokens.weight", "transformers")
    ties_head = "lm_head" not in network and embedding in tensors
    if ties_head:
        tensors[family.their_name("lm_head.weight", "transformers")] = tensors[embedding]
    targets = []
    for path, adapter in adapters(network).items():
        theirs = family.their_name(path, "transformers")
        if not f"{theirs}.".startswith(inside):
            targets.append(theirs)
            tensors |= {f"{theirs}.{leaf}": adapter[leaf] for leaf in ADAPTER_TENSORS if leaf in adapter}
    if not targets:
        raise no_adapter_error(source)
    in_peft_form = dict(to_peft(name, tensor.astype(mx.float32)) for name, tensor in tensors.items())
    save_tensors(folder / PEFT_WEIGHTS_FILE, in_peft_form, {"format": "pt"})

    alpha = tuning.scale * tuning.rank
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": pretrained.name,
        "revision": pretrained.revision,
        "r": tuning.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": tuning.dropout,
        "use_dora": tuning.kind == "dora",
        "bias": "none",
        "target_modules": targets,  # whole paths: a bare q_proj would match the tower's too
        "modules_to_save": whole or None,
        "inference_mode": True,
    }
    if ties_head:
        config["ensure_weight_tying"] = True
    write_json(folder / CONFIG_FILE, config)


def _whole_modules(network: Network, family: Family, tuning: Tuning) -> Iterator[str]:
    """Yields our paths of the modules that cover all that was trained whole.

    Each is one that transformers has and calls, since PEFT's wrapper cannot stand in for a tensor or a list.
    """
    modules = dict(network.named_modules())
    named = tuple(f"{prefix.ours}." for prefix in family.prefixes)
    callable_paths = {path for path in modules if f"{path}.".startswith(named)}
    for part in tuning.whole:
        below = {path for path in callable_paths if f"{path}.".startswith(f"{part}.")}
        yield from below or [part.rpartition(".")[0]]
