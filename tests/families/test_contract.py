"""Ours = transformers, for every family, on one ragged batch."""

import numpy as np
import pytest
from support.mlx_vlm_oracle import mlx_vlm_logits
from support.oracle import Oracle
from support.ours import assert_close, loss_and_gradients, losses, metrics, train, tuned
from support.peft_oracle import mirror
from support.rows import picture, ragged_rows, row
from support.tiny import EVERY_FAMILY

from mlx_vlmtrain import Collator, load

pytestmark = pytest.mark.parametrize("family", EVERY_FAMILY)


def test_token_ids_and_targets(tiny, family):
    model, oracle = load(tiny(family)), Oracle(tiny(family))
    for item in ragged_rows():
        batch, turns = Collator(model)([item]), oracle.turns(item)
        last_sequence = batch.tokens[batch.sequence_offsets[-2] :].tolist() + batch.labels[-1:].tolist()
        assert last_sequence == turns[-1][0]["input_ids"][0].tolist()
        assert batch.labels.tolist() == [t for inputs, first in turns for t in inputs["input_ids"][0, first:].tolist()]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train_type": "dora", "train_vision": True, "train_projector": True},
        {"train_type": "full", "train_vision": True, "train_projector": True},
    ],
    ids=["lora", "dora-everywhere", "full"],
)
def test_loss_and_gradients(tiny, family, settings):
    model, oracle = tuned(tiny(family), **settings), Oracle(tiny(family))
    their_gradients = mirror(model, oracle)
    expected = oracle.loss(ragged_rows())
    expected.backward()
    loss, gradients = loss_and_gradients(model, Collator(model)(ragged_rows()))
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, their_gradients(), 1e-3)


def test_first_logged_loss(tiny, family):
    train(tiny(family), ragged_rows(), batch_size=5, iters=1)
    oracle, (first,) = Oracle(tiny(family)), metrics("run")
    assert first["loss"] == pytest.approx(oracle.loss(ragged_rows()).item(), abs=1e-4)
    assert first["tokens"] == sum(oracle.row_loss(item)[1] for item in ragged_rows())


def test_greedy_generation(tiny, family):
    model, oracle = load(tiny(family)), Oracle(tiny(family))
    for images in ([], [picture(140, 84, 1), picture(50, 99, 2)]):
        item = row([*images, "What is this?"])
        expected = oracle.tokenizer.decode(oracle.greedy(**item, n=12), skip_special_tokens=False).strip()
        assert expected
        assert model.generate("What is this?", images, max_tokens=12) == expected


@pytest.mark.parametrize("train_type", ["lora", "dora", "full"])
def test_adapter_loads_in_mlx_vlm(tiny, family, train_type):
    # mlx-vlm's Idefics2 tower differs from transformers', so only its text side can be compared.
    item = ragged_rows()[0 if family == "idefics2" else 1]
    model = tuned(tiny(family), train_type=train_type, train_projector=True, train_vision=train_type == "lora")
    model.save_adapter("adapter")
    ((inputs, first),) = Oracle(tiny(family)).turns(item)
    theirs = mlx_vlm_logits(tiny(family), inputs, "adapter")[first - 1 : -1]
    ours = np.array(model.network.head(model.network(Collator(model)([item]))))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert np.abs(losses(model, [item]) - losses(load(tiny(family)), [item])).max() > 0.05


def test_learns_from_the_image_and_stops(tiny, family):
    red, blue = picture(64, 64, 1), picture(64, 64, 2)
    rows = [row([red, "Colour?"], "red"), row([blue, "Colour?"], "blue")]
    model = train(tiny(family), rows, iters=40, learning_rate=1e-2).model
    assert [model.generate("Colour?", [image]) for image in (red, blue)] == ["red", "blue"]
