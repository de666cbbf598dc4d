"""The published SmolVLM-256M, against transformers and PEFT. Downloads 0.5 GB the first time."""

import pytest
from support.oracle import Oracle
from support.ours import assert_close, loss_and_gradients, tuned
from support.peft_oracle import mirror

from mlx_vlmtrain import Collator
from mlx_vlmtrain.cli.demo import PROMPT, shelf_tag


def test_tokens_loss_gradients_and_generation():
    # The oracle is float32, and a GPU would otherwise compute in the model's bfloat16.
    model, item = tuned("smolvlm", max_image_tokens=64, dtype="float32"), shelf_tag(0)
    item["messages"][1]["content"] = [{"type": "text", "text": item["messages"][1]["content"]}]
    oracle = Oracle(model._loaded.spec.pretrained.folder, do_image_splitting=False)
    their_gradients = mirror(model, oracle)
    batch, ((inputs, _),) = Collator(model)([item]), oracle.turns(item)
    assert batch.tokens.tolist() + batch.labels[-1:].tolist() == inputs["input_ids"][0].tolist()

    expected = oracle.loss([item])
    expected.backward()
    loss, gradients = loss_and_gradients(model, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, their_gradients(), 1e-3)

    greedy = oracle.greedy(item["messages"][:1], item["images"], 8)
    assert model.generate(PROMPT, item["images"], max_tokens=8) == oracle.tokenizer.decode(greedy).strip()
