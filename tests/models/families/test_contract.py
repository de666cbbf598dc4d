"""What it takes for a family to be supported. Each one that is registered passes all of this."""

import gc
import os
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.consumers import assert_each_consumer_has_our_loss, row_for_mlx_vlm
from support.mlx_vlm_oracle import convert, mlx_vlm_logits
from support.oracle import Oracle
from support.ours import (
    assert_close,
    batch_of,
    complete,
    frozen_batch,
    loss_and_gradients,
    losses,
    metrics,
    train,
    tuned,
)
from support.peft_oracle import assert_fast_matches_peft, mirror
from support.rows import picture, questions, ragged_rows, row
from support.tiny import EVERY_FAMILY, quick_for

from mlx_vlmtrain import Collator, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.data.grounding import read_boxes
from mlx_vlmtrain.inference.sampler import SamplingParams, StoppingCriteria
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.kernels import banded_attention, checkpointing, device
from mlx_vlmtrain.models.pretrained.weights import linears
from mlx_vlmtrain.preprocessing.prepare import prepare_all

EVERYWHERE = {"train_vision": True, "train_projector": True}
every_family = pytest.mark.parametrize("family", EVERY_FAMILY)
# These tests exercise code that families share, so the quick suite takes one family for each kind of layer: attention,
# a recurrence beside experts, windows with shared keys, windows in which images see both ways, and a convolution.
KINDS_OF_LAYER = ("qwen2_vl", "qwen3_5_moe", "gemma4", "gemma3", "lfm2_vl")
each_kind_of_layer = pytest.mark.parametrize("family", quick_for(*KINDS_OF_LAYER))


@every_family
def test_token_ids_and_targets(tiny, family):
    model, oracle = load(tiny(family)), Oracle(tiny(family))
    for item in ragged_rows():
        batch, turns = Collator(model)([item]), oracle.turns(item)
        last_sequence = batch.tokens[batch.sequence_offsets[-2] :].tolist() + batch.labels[-1:].tolist()
        assert last_sequence == turns[-1][0]["input_ids"][0].tolist()
        assert batch.labels.tolist() == [t for inputs, first in turns for t in inputs["input_ids"][0, first:].tolist()]


def assert_loss_and_gradients_match(folder, train_type):
    model, oracle = tuned(folder, train_type=train_type, **EVERYWHERE), Oracle(folder)
    their_gradients = mirror(model, oracle)
    expected = oracle.loss(ragged_rows())
    expected.backward()
    loss, gradients = loss_and_gradients(model, Collator(model)(ragged_rows()))
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, their_gradients(), 1e-3)


@every_family
def test_dora_has_transformers_loss_and_gradients(tiny, family):
    assert_loss_and_gradients_match(tiny(family), "dora")


@each_kind_of_layer
def test_full_tuning_has_transformers_loss_and_gradients(tiny, family):
    assert_loss_and_gradients_match(tiny(family), "full")


# Besides each kind of layer, these have positions of their own: interleaved axes, and queries that grow.
@pytest.mark.parametrize("family", quick_for(*KINDS_OF_LAYER, "qwen3_vl", "mistral3"))
def test_greedy_generation(tiny, family):
    model, oracle = load(tiny(family)), Oracle(tiny(family))
    for images in ([], [picture(140, 84, 1), picture(50, 99, 2)]):
        item = row([*images, "What is this?"])
        expected = oracle.tokenizer.decode(oracle.greedy(**item, n=12), skip_special_tokens=False).strip()
        assert expected
        assert model.generate("What is this?", images, max_tokens=12) == expected


@each_kind_of_layer
def test_fast_is_peft_with_adapters_that_skip_the_prefix(on_cpu, tiny, family):
    assert_fast_matches_peft(tiny(family), [*ragged_rows()[:3], *questions()[2:4]])


@each_kind_of_layer
def test_shared_prefixes_and_gradient_checkpointing_are_exact(tiny, family, monkeypatch):
    model = tuned(tiny(family), **EVERYWHERE)
    separate, shared = (batch_of(model, questions(), share) for share in (False, True))
    assert len(shared.tokens) < 0.7 * len(separate.tokens)
    assert len(shared.image_offsets) - 1 == 3
    expected_loss, expected = loss_and_gradients(model, separate)
    redone, checkpointed = set(), checkpointing.checkpointed
    monkeypatch.setattr(
        checkpointing, "checkpointed", lambda layer, *rest: redone.add(id(layer)) or checkpointed(layer, *rest)
    )
    layers = set(map(id, [*model.network.decoder.layers, *model.network.tower.active_blocks()]))
    for enabled in (False, True):
        model.network.train().set_gradient_checkpointing(enabled)
        loss, gradients = loss_and_gradients(model, shared)
        assert redone & layers == (layers if enabled else set())
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        assert_close(gradients, expected)


@each_kind_of_layer
def test_on_a_gpu_attention_is_fused_and_exact(tiny, family, monkeypatch, use_gpu_branch):
    """Under a gradient, Metal fuses no call with a mask array or 8 queries or fewer. Only a window's block has one."""
    monkeypatch.setattr(banded_attention, "BLOCK", 16)
    model, calls, fused = tuned(tiny(family), **EVERYWHERE), [], mx.fast.scaled_dot_product_attention
    batch = batch_of(model, [*ragged_rows()[:3], *questions()[2:4], row([picture(1, 1), "?"], "a")], share=True)
    use_gpu_branch(False)
    expected_loss, expected = loss_and_gradients(model, batch)

    def watched(q, k, v, **options):
        calls.append((q.shape[2], options.get("mask")))
        return fused(q, k, v, **options)

    use_gpu_branch()
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    loss, gradients = loss_and_gradients(model, batch)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_close(gradients, expected)
    masks = [mask for _, mask in calls if isinstance(mask, mx.array)]
    assert min(queries for queries, mask in calls if not isinstance(mask, mx.array)) > 8
    assert bool(masks) == loaded_of(model).spec.pretrained.family.has_windows
    assert all(mask.shape[-2] <= 16 for mask in masks)


@each_kind_of_layer
def test_answers_do_not_depend_on_who_shares_the_batch(tiny, family):
    loaded = loaded_of(load(tiny(family)))
    engine = replace(loaded.engine.for_inference(), stopping=StoppingCriteria(frozenset(), 4096))
    examples = prepare_all(read([*questions()[:4], ragged_rows()[0]]), loaded.spec.example_builder, None).examples
    prompts = [
        loaded.spec.example_builder.prompt(example.conversation.turns[:-1], example.images) for example in examples
    ]
    alone = [complete(engine, [prompt], SamplingParams(4))[0] for prompt in prompts]
    assert complete(engine, prompts, SamplingParams(4, max_num_seqs=3)) == alone


@each_kind_of_layer
def test_a_quantized_run_keeps_to_its_memory_and_fills_the_caches(on_cpu, tiny, family):
    rows, settings = ragged_rows()[:3], {"quantization_bits": 4, "train_type": "dora", "fast": True}
    gc.collect()
    others = mx.get_active_memory()  # what earlier tests still hold
    trainer = train(tiny(family), rows, iters=2, batch_size=3, learning_rate=1e-3, **settings)
    assert (mx.get_peak_memory() - others) / device.GB <= trainer.check().peak_memory_gb
    assert list(Path(os.environ["MLX_VLMTRAIN_CACHE"]).rglob("*.safetensors"))

    first, second = (line["loss"] for line in metrics("run"))
    assert first == pytest.approx(losses(load(tiny(family), quantization_bits=4), rows).mean(), abs=1e-4)
    assert second < first
    again = load(adapter_path="run")
    np.testing.assert_allclose(losses(again, rows), losses(trainer.model, rows), atol=1e-4)
    cached, fresh = (model.target_losses(frozen_batch(model, rows)) for model in (trainer.model, again))
    np.testing.assert_allclose(cached, fresh, atol=1e-4)


@every_family
def test_boxes_are_read_as_they_were_written(tiny, family):
    spec = loaded_of(load(tiny(family))).spec
    item = {"image": picture(200, 200), "boxes": [[40, 20, 120, 160]], "labels": ["cat"]}
    (example,) = prepare_all(read([item], ReadOptions(box_format="xyxy")), spec.example_builder, None).examples
    (found,) = read_boxes(example.conversation.turns[-1].text, example.images[0], spec.pretrained.image_processor)
    assert found.label == "cat"
    np.testing.assert_allclose(found.corners, [0.2, 0.1, 0.6, 0.8], atol=0.005)


@every_family
def test_a_sharded_save_in_the_newer_naming(tiny, family):
    folder, rows = tiny(family, shard=True, original_format=False), ragged_rows()[:2]
    assert len(list(folder.glob("*.safetensors"))) > 1
    np.testing.assert_array_equal(losses(load(folder), rows), losses(load(tiny(family)), rows))


@every_family
def test_a_quantized_mlx_conversion(tiny, family):
    folder, item = convert(tiny(family), "converted", bits=4), row_for_mlx_vlm(family)
    model = load(folder)
    assert 4 in {linear.quantization.bits for linear in linears(model.network).values() if linear.quantization}
    ((inputs, first),) = Oracle(tiny(family)).turns(item)
    ours = np.array(model.network.head(model.network(Collator(model)([item]))))
    np.testing.assert_allclose(ours, mlx_vlm_logits(folder, inputs)[first - 1 : -1], atol=1e-3)


@pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword)")
# The tests above check every family's tensor names. Those here, but for the first, also rearrange tensors on saving.
@pytest.mark.parametrize("family", quick_for("qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "gemma4-moe", "paddleocr_vl"))
def test_exports_have_our_loss_in_the_programs_that_read_them(tiny, family):
    assert_each_consumer_has_our_loss(tiny, family, "dora")
