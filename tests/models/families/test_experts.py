"""What is peculiar to the mixtures of experts."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.consumers import IMAGE_ROW, exported, our_loss, trained, transformers_loss
from support.editing import assert_refused, copied, edit_tensors
from support.oracle import Oracle
from support.ours import assert_close, loss_and_gradients, losses, tuned

from mlx_vlmtrain import Collator, load
from mlx_vlmtrain.adapters.tuning import adapters
from mlx_vlmtrain.models.layers import experts

MIXTURES = ["qwen3_vl_moe", "qwen3_5_moe", "gemma4-moe"]


@pytest.mark.parametrize("family", MIXTURES)
def test_adapters_go_on_experts_only_when_asked_and_never_on_a_router(tiny, family):
    usual = set(adapters(tuned(tiny(family)).network))
    more = set(adapters(tuned(tiny(family), target_modules=["all-linear", "experts"]).network))
    assert any(".self_attn.q_proj" in path for path in usual) and any(path.endswith(".up_proj") for path in usual)
    assert more > usual and {path for path in more if ".experts." in path} == more - usual
    assert not any(path.endswith((".gate", "router.proj", "shared_expert_gate")) for path in more)


def test_adapters_on_experts_have_the_gradients_of_the_fused_weights(tiny):
    model, oracle = tuned(tiny("qwen3_5_moe"), target_modules=["experts"]), Oracle(tiny("qwen3_5_moe"))
    leaves, fused = {}, {}
    for path, adapter in adapters(model.network).items():
        a, b = (torch.tensor(np.array(x), requires_grad=True) for x in (adapter.lora_a, adapter.lora_b))
        leaves |= {f"{path}.lora_a": a, f"{path}.lora_b": b}
        fused[path] = adapter.scale * b @ a
    for index, layer in enumerate(oracle.model.model.language_model.layers):
        gate, up, down = (fused[f"decoder.layers.{index}.mlp.experts.{n}_proj"] for n in ("gate", "up", "down"))
        for name, change in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            setattr(layer.mlp.experts, name, layer.mlp.experts._parameters.pop(name).data + change)
    expected = oracle.loss([IMAGE_ROW])
    expected.backward()
    loss, gradients = loss_and_gradients(model, Collator(model)([IMAGE_ROW]))
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, {name: leaf.grad.numpy() for name, leaf in leaves.items()})


def test_adapters_on_experts_are_saved_and_fused(tiny):
    model = trained(tiny("qwen3_vl_moe"), target_modules=["experts"])
    np.testing.assert_array_equal(losses(load(adapter_path="adapter"), [IMAGE_ROW]), losses(model, [IMAGE_ROW]))
    exported("hf")
    assert transformers_loss("hf") == our_loss(model)
    assert_refused(lambda: exported("peft"), "experts", "hf")
    assert_refused(lambda: tuned(tiny("qwen3_vl_moe"), target_modules=["experts"], train_type="dora"), "no DoRA")


def test_quantized_experts_take_their_tokens_in_order(tiny, monkeypatch):
    model, calls, product = tuned(tiny("qwen3_vl_moe"), quantization_bits=4), [], experts.expert_product
    monkeypatch.setattr(experts, "expert_product", lambda *given: calls.append(given) or product(*given))
    loss_and_gradients(model, Collator(model)([IMAGE_ROW]))
    assert calls
    for _, weight, chosen in calls:
        assert weight.weight.dtype == mx.uint32
        assert chosen.tolist() == sorted(chosen.tolist())


def test_experts_load_in_either_published_layout(tiny):
    def turned(tensors):
        return {name: x.swapaxes(1, 2) if ".experts." in name else x for name, x in tensors.items()}

    folder = copied(tiny("qwen3_vl_moe"))
    edit_tensors(folder / "model.safetensors", turned)
    np.testing.assert_array_equal(losses(load(folder), [IMAGE_ROW]), losses(load(tiny("qwen3_vl_moe")), [IMAGE_ROW]))
