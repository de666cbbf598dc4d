"""This module merges a written probe into the projector's last layer, for other programs and for training it."""

import mlx.core as mx

from ..models.family import Family
from ..models.network import Network
from ..models.probe import WrittenProbe
from ..models.tensors import Tensors


def output_tensors(network: Network, family: Family) -> Tensors:
    """Returns the float tensors of the layer that a probe is merged into, under our names."""
    assert family.projector_output
    part, path = network.projector, ["projector"]
    for name in family.projector_output.split("."):
        key = int(name) % len(part) if isinstance(part, list) else name
        part, path = part[key], [*path, str(key)]
    if isinstance(part, mx.array):
        return {".".join(path): part}
    tensors = {"weight": part.dense()} | ({"bias": part.bias} if "bias" in part else {})
    return {".".join([*path, name]): tensor for name, tensor in tensors.items()}


def merged_tensors(network: Network, family: Family, probe: WrittenProbe) -> Tensors:
    """Returns those tensors as they would be with the probe in them, in float32."""
    return {name: probe.merged(name, tensor) for name, tensor in output_tensors(network, family).items()}
