"""This module fuses a tuning into its base, chooses a dtype that keeps the tuning, and writes the result in shards.

Tensors stay unevaluated until their shard is written. Each then lets go of the weight that it was made from.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import mlx.core as mx
from mlx.utils import tree_flatten

from ..adapters.adapter_file import save_tensors
from ..adapters.fusing import Layer, exported_weight, layers, linear_of, quantized_layers
from ..adapters.lora import LoRALinear
from ..adapters.qat import rounded_norms
from ..adapters.tuning import Tuning, adapters, trained_tensors
from ..kernels.quantized import Quantization, arrays_of, cast, unpacked
from ..loader import ModelSpec
from ..models.family import Family, Naming
from ..models.network import Network, Tensors
from ..models.pretrained.pretrained import INDEX_FILE, Pretrained
from ..models.pretrained.weights import attach_weights, float_tensors
from ..models.tensors import from_ours
from ..system.console import progress
from ..system.files import write_json

MOST_ERROR = 0.04  # the squared error of rounding, as a share of the squared change that the tuning made
SHARD_BYTES = 2 * 10**9
_HEAD, _EMBEDDING = "lm_head", "decoder.embed_tokens"


@dataclass(frozen=True)
class Precision:
    """Holds the dtypes to export in.

    They start as those of the base's files, which a loaded network no longer shows.
    """

    main: mx.Dtype  # for a quantized base, the dtype of its scales
    exceptions: Mapping[str, mx.Dtype]  # a 16-bit model may keep a few vectors in float32

    @classmethod
    def of(cls, pretrained: Pretrained, dtype: str | None) -> "Precision":
        """Reads the dtypes of the base's files. `dtype`, if given, replaces the main one."""
        stored = attach_weights(pretrained)
        vectors = {
            name: tensor.dtype
            for name, tensor in tree_flatten(stored.parameters())
            if tensor.ndim == 1 and not pretrained.family.mlx_offset(name)  # those are widened as they are read
        }
        exceptions = {name: own for name, own in vectors.items() if own != stored.dtype}
        exceptions |= {name: mx.float32 for name in vectors if pretrained.family.needs_float32(name)}
        return cls(getattr(mx, dtype) if dtype else stored.dtype, exceptions)

    @property
    def name(self) -> str:
        return str(self.main).rpartition(".")[2]

    def cast(self, name: str, tensor: mx.array) -> mx.array:
        is_float = mx.issubdtype(tensor.dtype, mx.floating)
        return tensor.astype(self.exceptions.get(name, self.main)) if is_float else tensor


def sufficient_precision(precision: Precision, network: Network, spec: ModelSpec) -> Precision:
    """Returns the first of `precision`, float16 and float32 that keeps the tuning in `network`.

    bfloat16 keeps 8 bits of a weight, so it rounds away a change of less than about 0.3%, and a light tuning changes
    most weights by less. This is judged on the weights, since a GPU's logits have rounding of their own that would hide
    the answer.
    """
    pretrained = spec.pretrained
    # A run is given --dtype bfloat16 after it has overflowed.
    may_overflow = pretrained.family.overflows_float16 or spec.metadata.dtype == "bfloat16"
    tries_float16 = precision.main == mx.bfloat16 and not may_overflow
    for dtype in (precision.main, *[mx.float16] * tries_float16):
        candidate = replace(precision, main=dtype)
        if dtype == mx.float32 or _rounding_error(candidate, network, pretrained) <= MOST_ERROR:
            return candidate
    return replace(precision, main=mx.float32)


def _rounding_error(precision: Precision, network: Network, pretrained: Pretrained) -> float:
    """Returns the squared rounding error over the squared change of the tuning, averaged over the tensors.

    Each tensor counts alike, so that one with a large change cannot hide the loss of the others'.
    """
    shares: list[float] = []
    for name, base, tuned in _changes(network, pretrained):
        error, change = (float((other - tuned).square().sum()) for other in (precision.cast(name, tuned), base))
        shares += [min(error / change, 1)] if change else []
    return fmean(shares or [0])


def _changes(network: Network, pretrained: Pretrained) -> Iterator[tuple[str, mx.array, mx.array]]:
    """Yields each tuned tensor's name, its value in the base, and its tuned value in float32."""
    for path, adapter in adapters(network).items():
        yield f"{path}.weight", adapter.linear.dense(), adapter.fused_weight()
    with mx.stream(mx.cpu):
        stored = float_tensors(attach_weights(pretrained))  # which are read one at a time, as they are needed
    for name, tensor in trained_tensors(network).items():
        if name in stored:
            mx.eval(stored[name])
            yield name, stored.pop(name), tensor


def fused_tensors(network: Network) -> Tensors:
    """Returns every tensor of the plain float model that computes what `network` does, under our names."""
    tensors = float_tensors(network)
    for path, adapter in adapters(network).items():
        for name, _ in tree_flatten(adapter.parameters()):
            tensors.pop(f"{path}.{name}", None)
        if "bias" in adapter.linear:
            tensors[f"{path}.bias"] = adapter.linear.bias
    tensors |= {f"{path}.weight": norm.gain() - 1 for path, norm in rounded_norms(network).items()}
    return tensors | {f"{path}.weight": float_weight(layer) for path, layer in layers(network).items()}


def float_weight(layer: Layer) -> mx.array:
    """Returns the weight that a layer computes with, in floats. After QAT, that is the quantized merge, unpacked."""
    if quantizer := linear_of(layer).fake_quantizer:
        return unpacked(cast(exported_weight(layer, quantizer.dtype, quantizer.quantization), mx.float32))
    return layer.fused_weight() if isinstance(layer, LoRALinear) else layer.dense()


def model_tensors(
    network: Network,
    family: Family,
    naming: Naming,
    precision: Precision,
    quantization: Quantization | None,
    copy_head: bool,
) -> Tensors:
    """Returns the fused model as its files will hold it. `copy_head` gives a tied model a head of its own."""
    tensors = fused_tensors(network)
    if quantization:
        for path, layer in quantized_layers(network, quantization).items():
            packed = arrays_of(exported_weight(layer, precision.main, quantization))
            tensors |= {f"{path}.{leaf}": tensor for leaf, tensor in zip(("weight", "scales", "biases"), packed)}
    if copy_head:
        table = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{_EMBEDDING}.")}
        tensors |= {_HEAD + name.removeprefix(_EMBEDDING): tensor for name, tensor in table.items()}
    return {
        family.their_name(name, naming): precision.cast(name, from_ours(family, name, tensor, naming != "mlx"))
        for name, tensor in sorted(family.to_files(tensors, naming).items())
    }


def quantize_as_exported(base: Network, tuning: Tuning, precision: Precision, quantization: Quantization) -> None:
    """Makes `base` what the export would be if the tuning had changed nothing."""
    tuned = tuple(f"{path}." for path in (*tuning.adapted, *tuning.whole))
    for path, layer in quantized_layers(base, quantization).items():
        linear = linear_of(layer)
        if f"{path}.weight.".startswith(tuned):
            linear.dequantize()
        linear.store(cast(exported_weight(linear, precision.main, quantization), base.dtype))
        mx.eval(linear.parameters())


def write_shards(folder: Path, tensors: Tensors, file_format: str) -> None:
    """Writes `tensors` as safetensors files, and empties the dict to free each shard's memory.

    The caller must hold no other reference to them, or to the network that they came from.
    """
    shards: list[list[str]] = []
    room, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    for name in tensors:
        if tensors[name].nbytes > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= tensors[name].nbytes

    weight_map = {}
    with progress(total=total, desc="Writing", unit="B", unit_scale=True, leave=False) as bar:
        for number, names in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            shard = {name: tensors.pop(name) for name in names}
            for name in names:
                mx.eval(shard[name])  # one at a time, so that one float32 weight exists at a time
                bar.update(shard[name].nbytes)
                weight_map[name] = file
            save_tensors(folder / file, shard, {"format": file_format})
            del shard
            mx.clear_cache()
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
