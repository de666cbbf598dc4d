"""Put our adapter's values into a PEFT model, by hand, and read its gradients back under our names."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from mlx_vlmtrain.adapters.tuning import trained_tensors

_LEAVES = {
    "lora_a": "lora_A.default.weight",
    "lora_b": "lora_B.default.weight",
    "m": "lora_magnitude_vector.default.weight",
}


def mirror(model, oracle):
    """Returns a function that gives the oracle's gradients."""
    family, tuning = model._loaded.spec.pretrained.family, model._loaded.spec.tuning
    config = LoraConfig(
        r=tuning.rank,
        lora_alpha=tuning.scale * tuning.rank,
        use_dora=tuning.kind == "dora",
        target_modules=[family.their_name(path, "transformers") for path in tuning.adapted],
    )
    if tuning.adapted:
        oracle.model = get_peft_model(oracle.model, config).eval()
    theirs = {name.removeprefix("base_model.model."): value for name, value in oracle.model.named_parameters()}
    pairs = {}
    for name, tensor in trained_tensors(model.network).items():
        path, _, leaf = family.their_name(name, "transformers").rpartition(".")
        parameter = pairs[name] = theirs[f"{path}.{_LEAVES.get(leaf, leaf)}"].requires_grad_()
        value = np.array(tensor)
        value = value.T if leaf in _LEAVES else np.moveaxis(value, -1, 1) if value.ndim > 2 else value
        parameter.data.copy_(torch.tensor(value))

    def gradient(name, parameter):
        value = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).numpy()
        return value.T if name.rpartition(".")[2] in _LEAVES else np.moveaxis(value, 1, -1) if value.ndim > 2 else value

    return lambda: {name: gradient(name, parameter) for name, parameter in pairs.items()}
