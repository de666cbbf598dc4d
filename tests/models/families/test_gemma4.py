"""What is peculiar to Gemma 4."""

import pytest
from support.consumers import IMAGE_ROW
from support.editing import copied
from support.ours import loss_and_gradients, tuned
from support.rows import row

from mlx_vlmtrain import Collator, load
from mlx_vlmtrain.models.families.gemma4.network import Gemma4Layer
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained


def test_layers_that_share_keys_and_values_see_the_target_rows_alone(tiny, monkeypatch):
    model, rows, compute = tuned(tiny("gemma4")), [], Gemma4Layer.compute
    monkeypatch.setattr(
        Gemma4Layer, "compute", lambda self, context, x, *rest: rows.append(len(x)) or compute(self, context, x, *rest)
    )
    batch = Collator(model)([IMAGE_ROW])
    loss_and_gradients(model, batch)
    assert rows == [len(batch.tokens)] * 2 + [len(batch.labels)] * 2


def texts_of(folder, item):
    batch, decode = Collator(load(folder))([item]), Pretrained(folder).tokenizer.decode
    return decode(batch.tokens[: batch.target_rows[0].item() + 1].tolist()), decode(batch.labels.tolist())


def test_an_answer_follows_the_empty_thought_that_it_is_asked_with(tiny):
    prompt, targets = texts_of(tiny("gemma4-dense"), row("How many?", "three"))
    assert prompt.endswith("<|turn>model\n<|channel>thought\n<channel|>")
    assert targets == "three<turn|>"


def test_reasoning_is_trained_in_the_models_own_channel(shared, tiny):
    folder = copied(tiny("gemma4"))
    (folder / "chat_template.jinja").write_text((shared / "gemma-4-e2b-latest" / "chat_template.jinja").read_text())
    prompt, targets = texts_of(folder, row("How many?", "<think>one, two</think>two"))
    assert "<|think|>" in prompt
    assert targets == "<|channel>thought\none, two\n<channel|>two<turn|>"


@pytest.mark.parametrize(("budget", "tokens"), [(70, 63), (200, 130), (1280, 266)])
def test_a_picture_takes_the_largest_of_its_budgets_that_is_allowed(shared, budget, tokens):
    assert Pretrained(shared / "gemma-4-e2b").image_processor.geometry(640, 480, budget).tokens == tokens
