"""AdamW over named float32 tensors, with a rate for each part of the network."""

import mlx.core as mx
from mlx.optimizers import AdamW

from .. import device
from ..models.tensors import Tensors


def _group(name: str) -> str:
    return next((part for part in ("tower", "projector") if name.startswith(f"network.{part}.")), "main")


def gradient_norm(gradients: Tensors) -> float:
    return float(mx.stack([gradient.square().sum() for gradient in gradients.values()]).sum().sqrt())


class Optimizer:
    def __init__(self, parameters: Tensors, weight_decay: float) -> None:
        self._names: dict[str, list[str]] = {}
        for name in parameters:
            self._names.setdefault(_group(name), []).append(name)
        # MLX leaves bias correction off by default, which makes early steps up to 6 times too large.
        self._adams = {group: AdamW(0.0, weight_decay=weight_decay, bias_correction=True) for group in self._names}
        for group, adam in self._adams.items():
            adam.init({name: parameters[name] for name in self._names[group]})
        self._states = [adam.state for adam in self._adams.values()]
        # Its shapes never change, so this compiles once.
        self._compiled = device.compiled(self._update, inputs=self._states, outputs=self._states)

    def update(self, parameters: Tensors, gradients: Tensors, scale: float, rates: dict[str, float]) -> Tensors:
        """The new parameters, evaluated. `scale` multiplies the gradients."""
        result = self._compiled(parameters, gradients, mx.array(scale), {g: mx.array(rates[g]) for g in self._adams})
        mx.eval(result, self._states)
        return result

    def _update(self, parameters: Tensors, gradients: Tensors, scale: mx.array, rates: Tensors) -> Tensors:
        result: Tensors = {}
        for group, adam in self._adams.items():
            adam.learning_rate = rates[group]
            result |= adam.apply_gradients({name: gradients[name] * scale for name in self._names[group]}, parameters)
        return result

    def state(self) -> Tensors:
        tensors: Tensors = {}
        for group, adam in self._adams.items():
            tensors[f"adam.steps.{group}"] = adam.state["step"]
            tensors |= {
                f"adam.{moment}.{name}": adam.state[name][moment] for name in self._names[group] for moment in "mv"
            }
        return tensors

    def restore(self, tensors: Tensors) -> None:
        # In place: the compiled update holds these very dicts.
        for group, adam in self._adams.items():
            adam.state["step"] = tensors[f"adam.steps.{group}"]
            for name in self._names[group]:
                adam.state[name].update({moment: tensors[f"adam.{moment}.{name}"] for moment in "mv"})
