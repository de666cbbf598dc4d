"""This module builds a network and loads its weights strictly: every tensor has a parameter, and the reverse."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from ...data.batch_sampler import split_to_fit
from ...errors import InputError
from ...kernels import device
from ...kernels.quantized import Quantization
from ..family import Family
from ..layers.basic import Linear
from ..network import Network, Tensors
from ..tensors import are_equal, has_torch_axes, read_tensors, some, to_ours
from .pretrained import Pretrained

GROUP_SIZE = 64
READ_BYTES, READ_SHARE = 2**27, 1 / 32  # of the stored weights, the most that is read at once


def linears(network: nn.Module) -> dict[str, Linear]:
    """Returns the network's linear layers and embeddings, by path."""
    return dict(sorted((path, module) for path, module in network.named_modules() if isinstance(module, Linear)))


def float_tensors(network: nn.Module) -> Tensors:
    """Returns all of the network's tensors, with each quantized weight unpacked. None is evaluated."""
    tensors = dict(tree_flatten(network.parameters()))
    for path, linear in linears(network).items():
        if linear.quantization:
            tensors[f"{path}.weight"] = linear.dense()
            del tensors[f"{path}.scales"]
            tensors.pop(f"{path}.biases", None)
    return tensors


def build_lazy_network(pretrained: Pretrained, bits: int | None = None, gpu_dtype: str | None = None) -> Network:
    """Returns the network that `load_network` would, from the config alone and with nothing evaluated.

    Weights that are already on disk are checked first, so that a wrong config is not blamed on the data.
    """
    if pretrained.has_weights:
        attach_weights(pretrained)
    network = pretrained.family.network(pretrained.config)
    if pretrained.ties_head:
        network.tie_head()
    cast_network(network, pretrained.family, _compute_dtype(pretrained, gpu_dtype, pretrained.stored_dtype))
    quantization = _at_load(pretrained, bits) or pretrained.quantization()
    if quantization:
        _quantize_text_side(network, quantization)
    return network.freeze()


def load_network(
    pretrained: Pretrained, bits: int | None = None, gpu_dtype: str | None = None, loaded: Tensors | None = None
) -> Network:
    """Loads a frozen network in evaluation mode. With `bits`, the decoder and head are quantized as they are read.

    `loaded` are tensors of this very model that are in memory already. They are used as they are, and not read again.
    """
    device.advise_once()
    quantization = _at_load(pretrained, bits)
    network = attach_weights(pretrained)
    unread = {name: tensor for name, tensor in tree_flatten(network.parameters()) if name not in (loaded or ())}
    # A view would keep the whole of the file's tensor, and be copied by every product.
    network.update(tree_map(mx.contiguous, network.parameters()))
    cast_network(network, pretrained.family, _compute_dtype(pretrained, gpu_dtype, network.dtype))
    if quantization:
        _quantize_text_side(network, quantization)
    if loaded:
        network.update(tree_unflatten([(name, loaded.get(name, x)) for name, x in tree_flatten(network.parameters())]))
    _read_in_groups(dict(tree_flatten(network.parameters())), unread)
    mx.clear_cache()
    return network


def _read_in_groups(parameters: Tensors, unread: Tensors) -> None:
    """Evaluates the parameters, each after the file's tensor of its name, which it takes out of `unread`.

    MLX reads a group's tensors on several threads. Groups are small, so that a second copy of the model never exists.
    """
    most = min(READ_BYTES, READ_SHARE * sum(tensor.nbytes for tensor in unread.values()))
    for group in split_to_fit(list(unread), lambda names: sum(unread[name].nbytes for name in names) <= most):
        mx.eval([unread.pop(name) for name in group])
        for name in group:
            mx.eval(parameters[name])
    mx.eval(parameters)  # with the scales that quantizing has added


def cast_network(network: Network, family: Family, dtype: mx.Dtype) -> None:
    """Makes the network compute in `dtype`, and hold its floats in it, except those that need float32."""
    network.dtype = dtype
    cast = [
        (name, tensor.astype(mx.float32 if family.needs_float32(name) else dtype))
        for name, tensor in tree_flatten(network.parameters())
        if mx.issubdtype(tensor.dtype, mx.floating)
    ]
    network.update(tree_unflatten(cast))


def attach_weights(pretrained: Pretrained) -> Network:
    """Returns a network whose parameters are the files' tensors, checked against the config but not yet read.

    Evaluate a parameter before you compute with it. Otherwise the GPU waits for the disk, and macOS ends GPU work that
    has waited for about five seconds.
    """
    family, network = pretrained.family, pretrained.family.network(pretrained.config)
    with mx.stream(mx.cpu):  # so that evaluating a tensor involves no GPU
        tensors, origins = _read(pretrained)
    pretrained.require_tower(tensors)
    embedding, head = tensors.get("decoder.embed_tokens.weight"), tensors.get("lm_head.weight")
    if pretrained.ties_head and (head is None or (embedding is not None and are_equal(head, embedding))):
        network.tie_head()
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("lm_head.")}
    for path, module in linears(network).items():
        stored = pretrained.quantization(family.their_name(path, "mlx")) if f"{path}.scales" in tensors else None
        if stored:
            if module.inputs % stored.group_size:
                raise InputError(
                    f"{origins[f'{path}.scales']} was padded by an early converter to a width that "
                    f"{pretrained.config_file} does not give ({module.inputs}). Use a newer conversion."
                )
            module.quantize(stored)

    _check_quantization(pretrained, origins)
    expected = dict(tree_flatten(network.parameters()))
    missing = {family.their_name(name, "hub") for name in expected.keys() - tensors.keys()}
    extra = {origins[name] for name in tensors.keys() - expected.keys()}
    if missing or extra:
        raise InputError(
            f"The weights do not match {pretrained.config_file}. "
            + (f"It calls for {some(missing)}, which the weights lack. " if missing else "")
            + (f"It has no place for {some(extra)}. " if extra else "")
            + "Use the config that was saved with these weights."
        )
    for name, parameter in expected.items():
        found = tensors[name].shape
        if found != parameter.shape:
            advice = network.tower.explain_shape(name, found, parameter.shape)
            raise InputError(
                f"{origins[name]} has shape {found}, but {pretrained.config_file} implies {parameter.shape}. "
                + (advice or "Use the config that was saved with these weights.")
            )
        if mx.issubdtype(parameter.dtype, mx.floating) and not mx.issubdtype(tensors[name].dtype, mx.floating):
            raise InputError(
                f"{origins[name]} is stored as {tensors[name].dtype}, in a quantization that MLX cannot train on. "
                "Use the original model with --quantization-bits 4, or an MLX conversion."
            )
    network.update(tree_unflatten(list(tensors.items())))
    table = network.decoder.embed_tokens
    network.dtype = table.weight.dtype if table.quantization is None else table.dense().dtype
    network.freeze()
    network.eval()  # a family from another package may use nn.Dropout
    return network


def stored_dtype(pretrained: Pretrained) -> mx.Dtype:
    """Returns the dtype of the files' floats, which many conversions' configs misstate, or else that of the config."""
    return attach_weights(pretrained).dtype if pretrained.has_weights else pretrained.stored_dtype


def _check_quantization(pretrained: Pretrained, origins: dict[str, str]) -> None:
    scales = next((origin for name, origin in origins.items() if name.endswith(".scales")), None)
    stated = pretrained.quantization()
    if scales and not stated:
        raise InputError(
            f"{scales} belongs to quantized weights, but {pretrained.config_file} has no quantization entry. "
            "Use the config that was saved with these weights."
        )
    if stated and not scales:
        raise InputError(
            f"{pretrained.config_file} says the weights are {stated.bits}-bit, but those in {pretrained.folder} have "
            "no scales. If they are not quantized, remove quantization and quantization_config from the config."
        )


def _read(pretrained: Pretrained) -> tuple[Tensors, dict[str, str]]:
    """Returns the files' tensors under our names and in our layout, and where each came from, for messages."""
    family = pretrained.family
    tensors: Tensors = {}
    origins: dict[str, str] = {}
    for file in pretrained.weight_files():
        for name, tensor in read_tensors(file).items():
            if family.is_unused(name):
                continue
            ours = family.our_name(name) or name
            if ours in tensors:
                raise InputError(f"{name} in {file} repeats {origins[ours]}. Keep one set of weights in the folder.")
            tensors[ours], origins[ours] = tensor, f"{name} in {file}"
    from_torch = has_torch_axes(tensors)
    tensors = {name: to_ours(family, name, tensor, from_torch) for name, tensor in tensors.items()}
    tensors = family.from_files(tensors, pretrained.config)
    return tensors, {
        name: origins.get(name) or f"{family.their_name(name, 'hub')} in {file.parent}" for name in tensors
    }


def _compute_dtype(pretrained: Pretrained, gpu_dtype: str | None, stored: mx.Dtype) -> mx.Dtype:
    # Many conversions store a bfloat16 model in float16, whose range it was never trained to keep within.
    if stored == mx.float16 and (pretrained.stored_dtype == mx.bfloat16 or pretrained.family.overflows_float16):
        stored = mx.bfloat16
    return device.compute_dtype(getattr(mx, gpu_dtype) if gpu_dtype else stored)


def _at_load(pretrained: Pretrained, bits: int | None) -> Quantization | None:
    """Returns the quantization to apply while loading, or None if none is asked for or the files have it already."""
    stored = pretrained.quantization()
    if bits and stored and stored.bits != bits:
        raise InputError(
            f"--quantization-bits (or the adapter) asks for {bits} bits, but {pretrained.config_file} says the weights "
            f"are already {stored.bits}-bit. Use --quantization-bits {stored.bits}, or the original model."
        )
    return Quantization(GROUP_SIZE, bits) if bits and not stored else None


def is_quantized_with_decoder(path: str, linear: Linear, quantization: Quantization) -> bool:
    """Returns whether quantizing the text side of a model includes this layer."""
    fits = linear.inputs % quantization.group_size == 0
    return path.startswith(("decoder.", "lm_head")) and fits and not linear.is_sensitive


def _quantize_text_side(network: Network, quantization: Quantization) -> None:
    for path, module in linears(network).items():
        if is_quantized_with_decoder(path, module, quantization):
            module.quantize(quantization)
            module.freeze()
