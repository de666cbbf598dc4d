"""Published weights against transformers and PEFT. Each model downloads 0.5 to 1 GB the first time.

`TEST_PUBLISHED=smolvlm-500m,smolvlm2,granite-docling` chooses the models.
"""

import os

import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from support.oracle import Oracle
from support.ours import assert_close, loss_and_gradients, tuned
from support.peft_oracle import mirror
from support.rows import row

from mlx_vlmtrain import Collator

DOCTAGS = "<doctag><picture><loc_10><loc_20><loc_490><loc_480><caption>A temple</caption></picture></doctag>"


@pytest.mark.slow
@pytest.mark.parametrize("name", os.getenv("TEST_PUBLISHED", "smolvlm").split(","))
def test_tokens_loss_gradients_and_generation(name):
    # The oracle is float32, and a GPU would otherwise compute in the model's bfloat16.
    model = tuned(name, max_image_tokens=64, dtype="float32")
    oracle = Oracle(model._loaded.spec.pretrained.folder, do_image_splitting=False)
    photo, question, answer = Image.fromarray(load_sample_image("china.jpg")), "What is this?", "A temple by a lake."
    if name == "granite-docling":
        question, answer = "Convert this page to docling.", DOCTAGS
        oracle.end_of_turn = oracle.tokenizer.eos_token_id
    item, their_gradients = row([photo, question], answer), mirror(model, oracle)
    batch, ((inputs, _),) = Collator(model)([item]), oracle.turns(item)
    assert batch.tokens.tolist() + batch.labels[-1:].tolist() == inputs["input_ids"][0].tolist()

    expected = oracle.loss([item])
    expected.backward()
    loss, gradients = loss_and_gradients(model, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert_close(gradients, their_gradients(), 1e-3)

    greedy = oracle.greedy(item["messages"][:1], item["images"], 8)
    assert model.generate(question, [photo], max_tokens=8) == oracle.tokenizer.decode(greedy).strip()
