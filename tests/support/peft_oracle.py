"""Put our adapter's values into a PEFT model, by hand, and read its gradients back under our names."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from mlx_vlmtrain.adapters.tuning import trained_tensors
from support.oracle import Oracle
from support.ours import assert_close, frozen_batch, loss_and_gradients, losses, tuned

_LEAVES = {
    "lora_a": "lora_A.default.weight",
    "lora_b": "lora_B.default.weight",
    "m": "lora_magnitude_vector.default.weight",
}


def mirror(model, oracle):
    """Copies our trained tensors into the oracle, and returns a function that gives its gradients under our names."""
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
        parameter, view = pairs[name] = _counterpart(theirs, family.their_name(name, "transformers"))
        view(parameter.requires_grad_().data).copy_(torch.tensor(np.array(tensor)))

    def gradient(parameter, view):
        return view(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).numpy()

    return lambda: {name: gradient(*pair) for name, pair in pairs.items()}


def _counterpart(theirs, name):
    """Returns their parameter, and a function that gives the view of it which is laid out as ours is."""
    path, _, leaf = name.rpartition(".")
    if leaf in _LEAVES:
        return theirs[f"{path}.{_LEAVES[leaf]}"], lambda x: x.t()
    experts, _, projection = path.rpartition(".")
    if experts.endswith(".experts") and projection == "down_proj":
        return theirs[path], lambda x: x
    if experts.endswith(".experts"):
        return theirs[f"{experts}.gate_up_proj"], lambda x: x.chunk(2, dim=1)[projection == "up_proj"]
    return theirs[name], lambda x: x.movedim(1, -1) if x.ndim > 2 and leaf == "weight" else x


def peft_loss_after_the_pictures(oracle, rows):
    """Transformers runs each row whole, and hooks keep PEFT's adapters off it through its first turn's last image."""
    prefix = 0

    def base_on_the_prefix(layer, inputs, adapted):
        return torch.cat([layer.base_layer(inputs[0])[..., :prefix, :], adapted[..., prefix:, :]], dim=-2)

    for layer in oracle.model.modules():
        if isinstance(layer, LoraLayer):
            layer.register_forward_hook(base_on_the_prefix)
    sums = []
    for each in rows:
        inputs, first_target = oracle.turns(each)[0]
        images = np.flatnonzero(inputs["input_ids"][0, :first_target] == oracle.model.config.image_token_id)
        closing_marks = oracle.closing_marks
        prefix = images[-1] + 1 + closing_marks if len(images) else 0
        sums.append(oracle.row_loss(each))
    return sum(total for total, _ in sums) / sum(count for _, count in sums)


def assert_fast_matches_peft(folder, rows, **settings):
    model, oracle = tuned(folder, **settings), Oracle(folder)
    their_gradients = mirror(model, oracle)
    expected = peft_loss_after_the_pictures(oracle, rows)
    expected.backward()
    loss, gradients = loss_and_gradients(model, frozen_batch(model, rows))
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, their_gradients())
    assert abs(loss - losses(model, rows).mean()) > 1e-3  # so the test can tell the two methods apart
