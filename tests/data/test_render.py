"""Long conversations, added tokens, base models, sizes that rows ask for, and points."""

from pathlib import Path

import pytest
from support.checking import altered, example, pretrained, run, targets
from support.reader_samples import PNG, chat, encoded, jsonl, write
from support.rows import picture, row
from support.tiny import EVERY_FAMILY
from transformers import AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.data import render
from mlx_vlmtrain.data.boxes import Annotation, Box
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.data.grounding import box_notes, read_boxes
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.media.images import ImageInfo, image_source
from mlx_vlmtrain.metrics.answers import score_answer
from mlx_vlmtrain.metrics.boxes import score_boxes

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
    with pytest.raises(InputError, match="is a base model"):
        Trainer(altered(tiny("qwen2_vl"), template), [chat("Q", "A")])


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"resized_width": 112, "resized_height": 60}, (56, 112)),
        ({"max_pixels": 8000}, smart_resize(200, 300, 28, 3136, 8000)),
        ({"min_pixels": 90000}, smart_resize(200, 300, 28, 90000, 10**7)),
    ],
)
@pytest.mark.parametrize("as_column", [False, True])
def test_a_row_sets_its_images_size(tiny, asked, expected, as_column):
    part = {"type": "image", "image": picture(300, 200)}
    given = chat([part], "A", **asked) if as_column else chat([part | asked], "A")
    (crop,) = example(tiny("qwen2_vl"), given).images[0].geometry.crops
    assert (crop.height, crop.width) == expected
    assert example(tiny("qwen2_vl"), given, image_tokens=4).images[0].geometry.tokens <= 4
    assert Trainer(tiny("idefics3"), [given]).check().changes["rows_with_unused_sizes"] == 1


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen2_vl", "<|object_ref_start|>tip<|object_ref_end|><|box_start|>(250,500)<|box_end|>"),
        ("qwen2_5_vl", '[{"point_2d": [28, 56], "label": "tip"}]'),
        ("qwen3_vl", '[{"point_2d": [250, 500], "label": "tip"}]'),
        ("llava", "tip: [0.250, 0.500]"),
    ],
)
def test_a_point_is_converted_as_a_box_is_and_read_back(tiny, family, written):
    given = {"image": picture(120, 120), "points": [[30, 60]], "labels": ["tip"]}
    found = example(tiny(family), given, box_format="xyxy")
    assert targets(tiny(family), found)[0].strip().startswith(written)
    assert read_boxes(written, found.images[0], pretrained(tiny(family)).image_processor) == [
        Box("tip", (0.25, 0.5) * 2)
    ]


def test_a_point_in_the_text_gets_the_warning_of_boxes(tiny):
    found = example(tiny("qwen2_5_vl"), chat("Q", '{"coordinate": [90, 60]}', image=picture(120, 120)))
    assert box_notes(found, pretrained(tiny("qwen2_5_vl")).image_processor) == ["resized_text_points"]


def test_a_point_scores_by_its_distance():
    truth = Annotation((Box("tip", (0.5, 0.5) * 2),))
    guesses = [
        Box("tip", (0.53, 0.53) * 2),
        Box("tip", (0.54, 0.54) * 2),
        Box("top", (0.5, 0.5) * 2),
        Box("tip", (0.5, 0.5, 1, 1)),
    ]
    assert [score_boxes([guess], truth)["recall"][0] for guess in guesses] == [1, 0, 0, 0]


def test_scores_do_not_depend_on_how_an_accent_is_stored():
    for answer, reference in (("Cafe\u0301", "Café"), ('{"cafe\\u0301": "e\\u0301"}', '{"café": "é"}')):
        assert score_answer(answer, [reference], {})["exact_match"] == (True, 1)
    assert score_answer("Café", ["Cafe\u0301"], {})["cer"] == (0, 4)
    assert score_boxes([Box("cafe\u0301", (0, 0, 1, 1))], Annotation((Box("Café", (0, 0, 1, 1)),)))["recall"] == (1, 1)


def test_a_box_format_that_nothing_uses_is_an_error(tiny, capsys):
    write(Path("a.png"), encoded(picture(30, 30)))
    assert run(tiny("qwen2_vl"), jsonl(Path("a.jsonl"), chat("Q", "A", image="a.png")), "--box-format", "xywh") == 2
    assert "no row's answer is boxes" in capsys.readouterr().err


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
