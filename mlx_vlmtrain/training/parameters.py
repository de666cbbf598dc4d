"""Finds the tensors that train, and joins the small ones of one shape into stacks.

LoRA on 28 layers has 392 small tensors. Cast, measured and updated one at a time, they would cost thousands of kernel
launches that each do almost nothing. So gradients are taken of stacks, and the optimizer updates stacks.
"""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..adapters.lora import DoRALinear, LoRALinear
from ..adapters.qat import fake_quantized, holding_weights
from ..kernels.device import UPDATE_BYTES
from ..kernels.split import split
from ..models.network import trains
from ..models.tensors import Tensors

SMALL_BYTES = UPDATE_BYTES // 16  # a larger tensor is worth a launch of its own


def part_of(name: str) -> str:
    """Returns the part of the network that a tensor belongs to. Each part has its own learning rate."""
    return next((part for part in ("tower", "projector") if name.startswith(f"network.{part}.")), "main")


class TrainedParameters:
    """Reads and writes a module's trained tensors without walking its tree. The module alone holds them.

    A stack is its members laid end to end along their first axis, and has the name of its first member.
    """

    def __init__(self, module: nn.Module) -> None:
        self._places = {name: _place(module, name) for name, _ in tree_flatten(module.trainable_parameters())}
        self._members: dict[str, list[str]] = {}  # by stack
        self._adapters = [owner for owner, key in self._places.values() if key == "lora_a" and _is_plain_adapter(owner)]
        self._fake_quantized = list(filter(trains, fake_quantized(module)))
        filling: dict[Hashable, list[str]] = {}
        for name, tensor in self.tensors().items():
            owner, key = self._places[name]
            kind = (part_of(name), tensor.shape, tensor.dtype, _is_plain_adapter(owner) and (key, owner.scale))
            can_join = tensor.ndim and tensor.nbytes <= SMALL_BYTES and kind in filling
            if not can_join or (len(filling[kind]) + 1) * tensor.nbytes > UPDATE_BYTES:
                filling[kind] = self._members[name] = []
            filling[kind].append(name)

    def tensors(self) -> Tensors:
        return {name: owner[key] for name, (owner, key) in self._places.items()}

    def assign(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            owner, key = self._places[name]
            owner[key] = tensor

    def stacked(self, tensors: Tensors) -> Tensors:
        """Joins a tensor for each trained name into stacks."""
        return {
            stack: mx.concatenate([tensors[name] for name in names]) if len(names) > 1 else tensors[stack]
            for stack, names in self._members.items()
        }

    def unstacked(self, stacks: Tensors) -> Tensors:
        """Returns the members of these stacks by name, as views."""
        tensors: Tensors = {}
        for stack, joined in stacks.items():
            names = self._members[stack]
            members = split(joined, [len(joined) // len(names)] * len(names)) if len(names) > 1 else [joined]
            tensors.update(zip(names, members))
        return tensors

    def value_and_grad(
        self, function: Callable[[], Any], stacks: Tensors, cast: mx.Dtype | None
    ) -> tuple[Any, Tensors]:
        """Calls a function of the module, and returns its result and the gradients with respect to `stacks`.

        The stacks are those of the module's present tensors. From then on it holds views of them, so that no tensor
        exists twice. With `cast`, adapters are scaled and cast to that dtype a stack at a time, and their layers have
        neither left to do.
        """
        scales = [(vars(adapter), adapter.scale) for adapter in self._adapters if cast]

        def with_stacks(stacks: Tensors) -> Any:
            self.assign(self.unstacked({name: self._prepared(name, x, cast) for name, x in stacks.items()}))
            for attributes, _ in scales:  # nn.Module takes ten times as long to set one
                attributes["scale"] = 1
            return function()

        with holding_weights(self._fake_quantized):  # so QAT quantizes once for an update, and from float32
            try:
                return mx.value_and_grad(with_stacks)(stacks)
            finally:
                self.assign(self.unstacked(stacks))
                for attributes, scale in scales:
                    attributes["scale"] = scale

    def _prepared(self, name: str, stack: mx.array, cast: mx.Dtype | None) -> mx.array:
        owner, key = self._places[name]
        if cast is None or not _is_plain_adapter(owner):
            return stack
        return (stack * owner.scale if key == "lora_a" else stack).astype(cast)


def _is_plain_adapter(owner: Any) -> bool:
    """Tells whether this is an adapter whose tensors only enter its products. DoRA also takes norms of them."""
    return isinstance(owner, LoRALinear) and not isinstance(owner, DoRALinear)


def _place(module: nn.Module, name: str) -> tuple[Any, str | int]:
    """Returns the module, dict or list that holds the tensor of this dotted name, and the tensor's key in it."""
    owner: Any = None
    child: Any = module
    for step in name.split("."):
        owner = child
        key = int(step) if isinstance(owner, list) else step
        child = owner[key]
    return owner, key
