"""Batched = alone, shared = separate, recomputed = kept, and what stands in for Metal."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ours import assert_close, loss_and_gradients, losses, tuned
from support.rows import picture, ragged_rows, row
from support.tiny import FAMILIES

from mlx_vlmtrain import Collator, InputError, TrainConfig, load
from mlx_vlmtrain.data.collate import pack
from mlx_vlmtrain.data.prepare import prepare_all
from mlx_vlmtrain.data.readers import read
from mlx_vlmtrain.kernels import device
from mlx_vlmtrain.models import head
from mlx_vlmtrain.models.features import Features
from mlx_vlmtrain.models.layers import basic, decoder, vision
from mlx_vlmtrain.models.layers.attention import attend
from mlx_vlmtrain.models.layers.basic import Linear
from mlx_vlmtrain.models.pretrained.weights import load_network

every_family = pytest.mark.parametrize("family", FAMILIES)
EVERYTHING = {"train_vision": True, "train_projector": True}

# Few seeds and words, so that rows often start alike.
images = st.builds(picture, st.sampled_from([1, 30, 97, 150]), st.sampled_from([9, 64, 120]), st.integers(0, 1))
words = st.sampled_from(["yes", "What is in the image?", "a blue dog", "2 €"])
exchange = st.tuples(st.builds(lambda pictures, text: [*pictures, text], st.lists(images, max_size=3), words), words)
conversations = st.lists(exchange, min_size=1, max_size=2).map(lambda turns: row(*sum(turns, ())))
batches = st.lists(conversations, min_size=1, max_size=4)


def batch_of(model, rows, share):
    examples = prepare_all(read(rows), model._encoder, None).examples
    packing = pack([s for example in examples for s in example.sequences], model._encoder.imaging, share)
    return Features(model._pretrained, model.network, model.network.frozen_cut()).batch(packing)


def questions():
    photo, other = picture(140, 84, 1), picture(140, 84, 2)
    return [
        row([photo, "What colour is this?"], "red and green"),
        row([other, "What colour is this?"], "red and green"),
        row([photo, "How many are there?"], "three"),
        row([photo, "What colour is this?"], "red and blue"),
        row([photo, "How many are there?"], "three"),
        row([photo, "How many are there?"], "three", [other, "And here?"], "two"),
    ]


@every_family
def test_each_row_has_the_loss_it_has_alone(tiny, family):
    model = tuned(tiny(family))

    @settings(max_examples=8)
    @given(batches, st.booleans())
    def check(rows, share):
        together = np.array(model.target_losses(batch_of(model, rows, share)))
        np.testing.assert_allclose(together, np.concatenate([losses(model, [item]) for item in rows]), atol=1e-4)

    check()


def test_a_batch_is_flat(tiny):
    batch = Collator(load(tiny("qwen2_vl")))(ragged_rows())
    assert batch.tokens.shape == (batch.sequence_offsets[-1],) and len(batch.sequence_offsets) == 6
    assert batch.image_offsets[:2] == (0, 15) and len(batch.image_offsets) == 8
    assert batch.image_features.shape == (batch.image_offsets[-1], 64)
    assert len(set(batch.tokens[batch.image_rows].tolist())) == 1
    assert batch.target_rows.shape == batch.labels.shape


@every_family
@pytest.mark.parametrize("settings", [{}, EVERYTHING], ids=["decoder", "everything"])
def test_shared_prefixes_and_recomputed_layers_are_exact(tiny, family, settings):
    model = tuned(tiny(family), **settings)
    separate, shared = (batch_of(model, questions(), share) for share in (False, True))
    assert len(shared.tokens) < 0.7 * len(separate.tokens)
    assert len(shared.image_offsets) - 1 == 3
    expected_loss, expected = loss_and_gradients(model, separate)
    for recompute in (False, True):
        model.network.train().set_recompute(recompute)
        loss, gradients = loss_and_gradients(model, shared)
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        assert_close(gradients, expected)


@pytest.mark.parametrize("train_type", ["lora", "full"])
def test_the_head_sees_only_target_rows_in_chunks(tiny, monkeypatch, train_type):
    model = tuned(tiny("idefics3"), train_type=train_type)
    batch = Collator(model)(ragged_rows())
    expected_loss, expected = loss_and_gradients(model, batch)
    seen, cross_entropy = [], device.cross_entropy
    monkeypatch.setattr(head, "CHUNK_TOKENS", 4)
    monkeypatch.setattr(device, "cross_entropy", lambda x, y: seen.append(len(x)) or cross_entropy(x, y))
    loss, gradients = loss_and_gradients(model, batch)
    assert max(seen) == 4 and sum(seen) == len(batch.labels) * (2 if train_type == "full" else 1)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_close(gradients, expected)


def test_work_that_no_target_needs_is_skipped(tiny, monkeypatch):
    model = load(tiny("llava"))
    rows_seen, call = {}, Linear.__call__
    monkeypatch.setattr(Linear, "__call__", lambda self, x: rows_seen.update({id(self): len(x)}) or call(self, x))
    batch = Collator(model)(ragged_rows())
    model.target_losses(batch)
    last = model.network.decoder.layers[-1]
    assert rows_seen[id(last.self_attn.k_proj)] == len(batch.tokens)
    assert rows_seen[id(last.self_attn.q_proj)] == rows_seen[id(last.mlp.up_proj)] == len(batch.labels)
    assert [id(block.mlp.fc1) in rows_seen for block in model.network.tower.encoder["layers"]] == [True, True, False]


def test_no_gradient_flows_below_the_lowest_trained_layer(tiny, monkeypatch):
    model, reached, call = tuned(tiny("qwen3_5"), target_modules=["layers.2.*"]), set(), decoder.DecoderLayer.__call__

    def watched(layer, x, step):
        probe = mx.custom_function(lambda y: y)
        probe.vjp(lambda _, cotangent, __: reached.add(step.index) or cotangent)
        return probe(call(layer, x, step))

    monkeypatch.setattr(decoder.DecoderLayer, "__call__", watched)
    loss_and_gradients(model, Collator(model)(ragged_rows()))
    assert min(reached) == 2


@every_family
def test_fused_attention_gets_no_mask_array_and_no_short_query(tiny, family, monkeypatch):
    model, calls, fused = tuned(tiny(family), **EVERYTHING), [], mx.fast.scaled_dot_product_attention

    def watched(q, k, v, **options):
        calls.append((q.shape[2], options.get("mask")))
        return fused(q, k, v, **options)

    batch = batch_of(model, [*ragged_rows(), *questions(), row([picture(1, 1), "?"], "a")], share=True)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    loss_and_gradients(model, batch)
    assert min(queries for queries, _ in calls) > 8
    assert all(mask is None or isinstance(mask, str) for _, mask in calls)


@every_family
@pytest.mark.parametrize("train_type", ["lora", "dora", "full"])
def test_bfloat16_stays_bfloat16_between_layers(tiny, family, train_type, monkeypatch):
    model, seen = load(tiny(family)), set()
    expected = losses(model, ragged_rows()[1:2]).mean()
    model.network = load_network(model._pretrained, dtype=mx.bfloat16)
    model.add_adapters(TrainConfig(train_type=train_type, **EVERYTHING))

    def watching(function):
        def watched(*arguments, **options):
            result = function(*arguments, **options)
            seen.update(x.dtype for x in (*arguments, result) if isinstance(x, mx.array))
            return result

        return watched

    for owner, name in (
        (decoder, "run_layer"),
        (vision, "run_layer"),
        (Linear, "__call__"),
        (device, "fused_attention"),
    ):
        monkeypatch.setattr(owner, name, watching(getattr(owner, name)))
    loss, gradients = loss_and_gradients(model, Collator(model)(ragged_rows()[1:2]))
    assert seen == {mx.bfloat16}
    assert {gradient.dtype for gradient in gradients.values()} == {np.dtype("float32")}
    assert loss == pytest.approx(expected, rel=0.05)


def test_the_cpu_shortcuts_equal_mlx():
    x, (q, k, v) = mx.random.normal((100, 100)) * 50, mx.random.normal((3, 2, 3, 300, 16))
    with device.gradient_free():
        assert mx.allclose(device.sigmoid(x), mx.sigmoid(x), atol=1e-6)
        expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25)
        assert mx.allclose(device.fused_attention(q, k, v, 0.25, causal=False), expected, atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_unpacked_quantized_product_equals_the_packed(tiny, monkeypatch, bits):
    model = tuned(tiny("qwen2_vl"), quantization_bits=bits)
    batch = Collator(model)(ragged_rows()[:3])
    monkeypatch.setattr(basic, "UNPACKED_VALUES", 3000)
    loss, gradients = loss_and_gradients(model, batch)
    monkeypatch.setattr(device, "prefers_dense_product", lambda rows: False)
    expected_loss, expected = loss_and_gradients(model, batch)
    assert loss == pytest.approx(expected_loss, abs=1e-4)
    assert_close(gradients, expected)


def test_the_loss_keeps_the_small_terms_of_a_large_vocabulary():
    logits = np.full((1, 151_936), -17.0, np.float32)
    logits[0, 0] = 0
    expected = np.log1p(151_935 * np.exp(-17.0))
    assert device.cross_entropy(mx.array(logits), mx.array([0])).item() == pytest.approx(expected, abs=2e-5)


def test_short_attention_keeps_large_scores_in_bfloat16():
    q, k, v = (mx.random.normal((1, tokens, 2, 64), key=mx.random.key(n)) for n, tokens in enumerate((4, 30, 30)))
    q[..., 0] = k[..., 0] = 50  # as Qwen2's biases make them
    q, k, v = (x.astype(mx.bfloat16) for x in (q, k, v))
    with device.gradient_free():
        expected = attend(*(x.astype(mx.float32) for x in (q, k, v)), causal=True)
    assert mx.allclose(attend(q, k, v, causal=True), expected, atol=0.01)


def test_a_batch_from_before_the_projector_trained_is_refused(tiny):
    model = load(tiny("qwen2_vl"))
    batch = Collator(model)(ragged_rows())
    model.add_adapters(TrainConfig(train_projector=True))
    with pytest.raises(InputError, match="Collate the rows again"):
        model.target_losses(batch)


def test_the_head_holds_no_more_logits_than_the_memory_prediction_counts():
    rows, vocabulary = 32, 20_000
    linear, hidden = Linear(8, vocabulary), mx.ones((rows, 8))
    mx.eval(linear.parameters(), hidden)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(mx.value_and_grad(lambda x: head._losses_with_gradient(linear, mx.arange(rows), x).sum())(hidden))
    assert mx.get_peak_memory() - before <= head.LOGIT_COPIES * rows * vocabulary * 4 * device.memory_margin()
