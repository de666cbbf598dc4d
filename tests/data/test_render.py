"""The renderer handles long conversations, added tokens and base models."""

from pathlib import Path

import pytest
from support.checking import altered, pretrained, run
from support.reader_samples import PNG, chat, write
from support.rows import picture, row
from support.tiny import EVERY_FAMILY
from transformers import AutoTokenizer

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.data import render
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.media.images import ImageInfo, image_source

NUMBERING = (
    "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|image_pad|>' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ messages | length + 1 }} assistant\n{% endif %}"
)


def conversation(count, system=None):
    turns = [text for n in range(count) for text in ([picture(30, 30), f"Q{n}"] if n % 9 == 0 else f"Q{n}", f"A{n}")]
    given = row(*turns, system=system)
    given["messages"][7 + bool(system)]["weight"] = 0
    return read([given]).rows[0].turns


@pytest.mark.parametrize("family", [*EVERY_FAMILY, "numbered turns"])
@pytest.mark.parametrize("system", [None, "S"])
def test_windows_give_what_rendering_each_answer_gives(tiny, monkeypatch, family, system):
    folder = tiny(family) if family in EVERY_FAMILY else altered(tiny("qwen2_vl"), NUMBERING)
    renderer, turns = pretrained(folder).renderer, conversation(20, system)
    by_windows = renderer.transcripts(turns)
    monkeypatch.setattr(render, "_WINDOW", 100)
    assert by_windows == renderer.transcripts(turns)


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava"])
def test_rendering_is_linear_in_turns(tiny, monkeypatch, family):
    renderer, rendered = pretrained(tiny(family)).renderer, []
    apply = renderer.template.render
    monkeypatch.setattr(
        renderer.template, "render", lambda turns, **how: rendered.append(len(turns)) or apply(turns, **how)
    )
    renderer.transcripts(conversation(200))
    assert sum(rendered) < 30 * 200  # each answer after its whole history would be 400 * 200


def test_tokens_that_the_user_added_stay_single(tiny):
    folder = altered(tiny("qwen2_vl"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<cell>", "<|end_of_cell|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    renderer = pretrained(folder).renderer

    def target_ids(answer):
        (transcript,) = renderer.transcripts(read([chat("Q", answer)]).rows[0].turns)
        sequence = renderer.tokenize(transcript, ())
        return sequence.ids[sequence.is_target].tolist()

    assert target_ids("<cell>red<|end_of_cell|>") == tokenizer("<cell>red<|end_of_cell|><|im_end|>").input_ids
    for token in ("<|im_start|>", "<|vision_pad|>", "<|video_pad|>", "<|endoftext|>"):
        assert tokenizer.convert_tokens_to_ids(token) not in target_ids(token)


def test_a_base_model_is_blamed_and_not_the_rows(tiny):
    template = "{% for part in messages %}{% if part.text is defined %}{{ part.text }}{% endif %}{% endfor %}"
    with pytest.raises(InputError, match="base model"):
        Trainer(altered(tiny("qwen2_vl"), template), [chat("Q", "A")])


def test_a_column_with_a_comma_can_be_named(tiny, capsys):
    data = write(Path("a.csv"), 'Ask,"Total, USD",other\nQ,17,x')
    assert run(tiny("qwen2_vl"), data, "--columns", "question=Ask,answer=Total, USD") == 0
    assert "[[17<|im_end|>]]" in capsys.readouterr().out


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_shortcuts_give_what_transformers_gives(tiny, family):
    model = pretrained(tiny(family))
    renderer, example_builder = model.renderer, model.example_builder(4096, 1280)
    image = example_builder.place(image_source(PNG), ImageInfo("", 64, 48))
    turns = [Turn("user", ("See ", image.source, " and ", image.source, " here")), Turn("assistant", ("Red",))]
    messages = [renderer._message(turn) for turn in turns]
    switch = {"enable_thinking": False} if model.image_processor.switches_thinking else {}
    expected = model.tokenizer.apply_chat_template(messages, chat_template=model.template, tokenize=False, **switch)
    assert renderer.template.render(messages, generation_prompt=False, thinking=False) == expected

    (transcript,) = renderer.transcripts(turns)
    text, _ = renderer._write_markup(transcript, [image, image])
    whole = renderer.vocabulary.opening(text) + renderer.vocabulary.encode(text).ids
    assert renderer.tokenize(transcript, [image, image]).ids.tolist() == whole
