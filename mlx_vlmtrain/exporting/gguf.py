"""This module exports a fused model for llama.cpp and Ollama: a GGUF file each for the decoder and the vision side.

The family's `GgufRecipe` says what goes into them, and they are written a tensor at a time.
"""

import math
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Kind

from ..adapters.adapter_file import AdapterFiles
from ..adapters.fusing import layers, linear_of
from ..adapters.lora import LoRALinear
from ..adapters.qat import QatRecipe
from ..adapters.tuning import Tuning, without_adapters
from ..data.example import Example
from ..errors import InputError
from ..kernels.quantized import Quantization
from ..loader import ModelSpec, load_model
from ..models.families.registry import FAMILIES
from ..models.gguf_recipe import VISION_SIDE, GgufRecipe, Keys, no_gguf
from ..models.layers.basic import Linear
from ..models.network import Network, Tensors
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import linears
from ..models.tensors import from_ours
from ..runs.adapters import run_of
from ..system.console import progress
from ..system.files import GGUF_FILE, GGUF_VISION_FILE
from .format import ExportFormat
from .gguf_vocabulary import VOCABULARY_KEYS
from .ollama import write_modelfile
from .probe import probe_logits
from .prompts import jinja_template
from .weights import float_weight, fused_tensors

KINDS = {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": Kind.BF16, 8: Kind.Q8_0, 4: Kind.Q4_0}
_HEADS = ("token_embd.weight", "output.weight")
_BITS = {Kind.Q8_0: 8, Kind.Q4_0: 4}
_FLOATS = {Kind.F32: mx.float32, Kind.F16: mx.float16, Kind.BF16: mx.bfloat16}
PIECE_VALUES = 2**24  # the most values of a tensor that are encoded at a time


class GgufFormat(ExportFormat):
    name, reader, library, language = "gguf", "llama.cpp", "gguf", "sh"
    can_quantize = True

    def __init__(self, spec: ModelSpec, files: AdapterFiles, bits: int | None, dtype: str | None) -> None:
        super().__init__(spec, files, bits, dtype)
        self._recipe = recipe = recipe_for(self.pretrained)
        self._keys = _under(recipe.architecture, recipe.decoder_keys())
        self._keys |= _under("tokenizer.ggml", VOCABULARY_KEYS[recipe.tokenizer](self.pretrained))
        self._keys["tokenizer.chat_template"] = jinja_template(self.pretrained, spec.metadata, recipe.around_image)
        self._vision_keys = {"general.type": "mmproj"} | _under("clip", recipe.clip_keys())
        self._vision_keys |= _under("clip.vision", recipe.vision_keys(spec.max_image_tokens))

    def follow(self, recipe: QatRecipe) -> None:
        if self.bits:
            raise InputError(
                f"{self.files.folder} was trained with --qat for MLX's {recipe.bits}-bit quantization, and GGUF's own "
                f"{KINDS[self.bits].name} rounds to other values. Use --format mlx, or drop --quantization-bits to "
                "write the trained values as floats."
            )
        super().follow(recipe)

    @property
    def warnings(self) -> list[str]:
        run = run_of(self.files.folder)
        trained = (run[1].summary.get("image_tokens") or {}) if run else {}
        image_tokens = min(trained.get("median") or self.spec.max_image_tokens, self.spec.max_image_tokens)
        return [*self._recipe.ollama_warnings(image_tokens), *self._recipe.warnings]

    @property
    def ollama_versions(self) -> str:
        return "0.24 or later" if self.pretrained.family.ollama_format == "gguf" else "0.30 or later"

    def usage(self, name: str, base: str) -> str:
        flags = self._recipe.image_flags(self.spec.max_image_tokens)
        return (
            f"cd {shlex.quote(name)}\n"
            f"llama-mtmd-cli -m {GGUF_FILE} --mmproj {GGUF_VISION_FILE} --jinja --temp 0 {flags} \\\n"
            "    --image picture.jpg -p 'Describe this.'"
        )

    def write_settings(self, folder: Path) -> None:
        sources, vocabulary = [f"./{GGUF_FILE}", f"./{GGUF_VISION_FILE}"], self.pretrained.renderer.vocabulary
        adds_start = self._keys["tokenizer.ggml.add_bos_token"]
        start = vocabulary.token(self._keys["tokenizer.ggml.bos_token_id"]) if adds_start else None
        write_modelfile(folder, self.pretrained, self.spec.metadata, sources, self._recipe.around_image, start or "")

    def weights_writer(self, folder: Path, network: Network, tuning: Tuning) -> Callable[[], None]:
        fused = sorted(fused_tensors(network).items())
        tensors = {name: from_ours(self.pretrained.family, name, tensor, to_torch=True) for name, tensor in fused}
        return partial(self._write, folder, self._recipe.decoder_tensors(tensors), self._recipe.vision_tensors(tensors))

    def exported_logits(self, folder: Path, probe: Example) -> np.ndarray:
        return self._logits_as_written(self.spec, probe)

    def control_logits(self, tuning: Tuning, probe: Example) -> np.ndarray | None:
        return self._logits_as_written(self.spec.base, probe) if self.bits else None

    def _write(self, folder: Path, decoder: Tensors, vision: Tensors) -> None:
        recipe, floats = self._recipe, self.precision.name
        write_file(folder / GGUF_FILE, recipe.architecture, self._keys, decoder, KINDS[self.bits or floats], recipe)
        write_file(folder / GGUF_VISION_FILE, "clip", self._vision_keys, vision, KINDS[floats], recipe)

    def _logits_as_written(self, spec: ModelSpec, probe: Example) -> np.ndarray:
        """Returns our network's logits with its weights rounded as in the files, which we cannot run themselves."""
        model = load_model(spec)
        network = model.engine.network
        for layer in layers(network).values():
            if isinstance(layer, LoRALinear) or layer.fake_quantizer:
                linear_of(layer).store(float_weight(layer))
                linear_of(layer).fake_quantizer = None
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


def recipe_for(pretrained: Pretrained) -> GgufRecipe:
    recipe = pretrained.family.gguf_recipe
    if recipe is None:
        able = ", ".join(family.model_types[0] for family in FAMILIES if family.gguf_recipe)
        raise no_gguf(pretrained.name, f"{pretrained.model_type} is not among the families {able}")
    return recipe(pretrained.name, pretrained.config, pretrained.renderer)


def write_file(
    path: Path, architecture: str, keys: Mapping[str, Any], tensors: Tensors, kind: Kind, recipe: GgufRecipe
) -> None:
    """Writes one GGUF file, with its matrices in the type `kind`, and empties `tensors` to free their memory."""
    writer = gguf.GGUFWriter(path, architecture)
    file_type = gguf.LlamaFileType["ALL_F32" if kind == Kind.F32 else f"MOSTLY_{kind.name}"]
    stamp = {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    for key, value in {**stamp, **keys}.items():
        # llama.cpp wants its counts unsigned, but the numbers in its lists signed.
        own = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, own)
    kinds = {
        name: kind_for(tensor, kind, name in _HEADS) if _takes_any_kind(name, tensor, recipe) else Kind.F32
        for name, tensor in tensors.items()
    }
    for name, own_kind in kinds.items():
        shape = gguf.quant_shape_to_byte_shape(tensors[name].shape, own_kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, own_kind in progress(kinds.items(), desc=f"Writing {path.name}", unit=" tensors", leave=False):
        writer.write_tensor_data(encoded(tensors.pop(name), own_kind))
        mx.clear_cache()
    writer.close()


def kind_for(tensor: mx.array, wanted: Kind, is_head: bool) -> Kind:
    """Returns the type for a linear layer's weight: `wanted`, unless its blocks do not fit or it is the head."""
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    if tensor.shape[-1] % block:
        return Kind.F16
    return Kind.Q8_0 if wanted == Kind.Q4_0 and is_head else wanted  # four bits cost most there


def _takes_any_kind(name: str, tensor: mx.array, recipe: GgufRecipe) -> bool:
    is_matrix = tensor.ndim == (3 if name.endswith("_exps.weight") else 2)
    return is_matrix and not any(part in name for part in recipe.float32_matrices)


def encoded(tensor: mx.array, kind: Kind) -> np.ndarray:
    """Returns a tensor's bytes in the type `kind`, by row."""
    result = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    for piece in _pieces(tensor):
        values = np.ascontiguousarray(np.array(tensor[piece].astype(mx.float32)))
        result[piece] = gguf.quantize(values, kind).view(np.uint8)
    return result


def round_as_written(linear: Linear, kind: Kind, dtype: mx.Dtype) -> None:
    """Rounds a layer's weight as the file does.

    Q8_0 and Q4_0 are cases of MLX's own quantization, so the layer takes hardly more memory than its file.
    """
    linear.dequantize()
    weight = linear.weight
    if kind not in _BITS:
        linear.weight = weight.astype(_FLOATS[kind]).astype(dtype)
    else:
        bits, (group, size) = _BITS[kind], gguf.GGML_QUANT_SIZES[kind]
        blocks = mx.array(encoded(weight, kind)).reshape(*weight.shape[:-1], -1, size)  # a float16 scale, then steps
        steps = blocks[..., 2:]
        if bits == 8:
            steps = steps ^ 128  # from signed
        else:  # a byte holds steps half a block apart, and MLX wants neighbours
            steps = mx.concatenate([steps & 15, steps >> 4], axis=-1)
            steps = steps[..., ::2] | (steps[..., 1::2] << 4)
        linear.weight = steps.flatten(-2).view(mx.uint32)
        linear.scales = blocks[..., :2].flatten(-2).view(mx.float16).astype(dtype)
        linear.biases = linear.scales * -(2 ** (bits - 1))
        linear.__dict__["quantization"] = Quantization(group, bits)
    mx.eval(linear.parameters())


def _pieces(tensor: mx.array) -> list[slice]:
    """Splits a tensor's rows into slices, so that a table of billions of values is never widened to float32 whole."""
    rows = max(1, PIECE_VALUES // math.prod(tensor.shape[1:]))
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)] if tensor.ndim > 1 else [slice(None)]
