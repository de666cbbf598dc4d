"""Only the answers and their terminators are trained, whatever the template, the tokens or the length of a chat."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checking import altered, decode, example, examples, prepared, pretrained, run, targets
from support.oracle import end_of_turn
from support.reader_samples import PNG, chat, write
from support.rows import picture, row
from support.templates import TEMPLATES
from support.tiny import EVERY_FAMILY
from transformers import AutoTokenizer

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.data import render
from mlx_vlmtrain.data.conversation import Turn
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.media.images import ImageInfo, image_source

every_family = pytest.mark.parametrize("family", EVERY_FAMILY)
SMALL, LARGE = picture(30, 40), picture(500, 300, 1)


def answers(folder, item):
    """Without the space that some templates put between the role and the answer."""
    return [text.removeprefix(" ") for text in targets(folder, item)]


def ended(family, *texts):
    return [text + end_of_turn(family) for text in texts]


def control_tokens(folder):
    own = pretrained(folder)
    added = own.tokenizer.added_tokens_decoder.items()
    return {
        i: token.content
        for i, token in added
        if token.special and token.content not in own.image_processor.content_tokens
    }


def with_reasoning(item, *thoughts):
    for message, thought in zip(item["messages"][1::2], thoughts, strict=True):
        message["reasoning_content"] = thought
    return item


@every_family
def test_every_data_layout_gives_the_same_tokens(tiny, family):
    SMALL.save("a.png")
    question, answer = "What is this?", "a cat"
    text, reply = {"type": "text", "text": question}, {"role": "assistant", "content": answer}

    def asking(*content):
        return [{"role": "user", "content": list(content)}, reply]

    plain = {"role": "user", "content": question}
    rows = [
        {"images": ["a.png"], "messages": asking({"type": "image"}, text)},
        {"images": ["a.png"], "messages": asking({"type": "image", "text": None}, text | {"image": None})},
        *({key: value, "messages": [plain, reply]} for key in ("image", "images") for value in ("a.png", ["a.png"])),
        {"messages": asking({"type": "image", "image": "a.png"}, text)},
        {"messages": asking({"type": "image_url", "image_url": {"url": "a.png"}}, text)},
        {"image": "a.png", "prompt": [plain], "completion": [reply]},
        {
            "image": "a.png",
            "conversations": [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}],
        },
        {"images": ["a.png"], "instruction": question, "input": "", "output": answer},
        {"images": ["a.png"], "query": f"<image>{question}", "response": answer},
        {"images": ["a.png"], "texts": [{"user": question, "assistant": answer}]},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([["image", "question", "answer"], ["a.png", question, answer]])
    found = [
        *examples(tiny(family), "rows.jsonl"),
        *examples(tiny(family), "rows.csv"),
        example(tiny(family), {"image": SMALL, "caption": answer}, prompt=question),
    ]
    assert len(found) == len(rows) + 2
    assert len({np.stack(item.sequences[0].expand()).tobytes() for item in found}) == 1
    assert len(found[0].images) == 1


@every_family
def test_later_questions_and_the_word_assistant_are_not_trained(tiny, family):
    item = row("Are you an assistant?\nASSISTANT: no\nAssistant: no", "yes", "yes", "two €", system="assistant")
    assert answers(tiny(family), example(tiny(family), item)) == ended(family, "yes", "two €")


@every_family
@pytest.mark.parametrize(
    "images",
    [[SMALL, LARGE], *(pytest.param(images, marks=pytest.mark.slow) for images in ([], [SMALL], [LARGE]))],
    ids=["two", "none", "small", "large"],
)
def test_images_in_any_turn_leave_the_targets_alone(tiny, family, images):
    for place in range(3):
        questions = [["Which?", *images] if turn == place else ["Which?"] for turn in range(3)]
        item = example(tiny(family), row(questions[0], "one", questions[1], "two", questions[2], "three"))
        assert answers(tiny(family), item) == ended(family, "one", "two", "three")
        assert [(image.info.width, image.info.height) for image in item.images] == [image.size for image in images]
        last = item.sequences[-1]
        tokens, _, image_index = last.expand()
        assert len(tokens) == last.length
        assert np.bincount(image_index + 1)[1:].tolist() == [image.geometry.tokens for image in item.images]


@every_family
def test_an_answer_of_weight_zero_is_shown_but_not_trained(tiny, family):
    item = row("One?", "yellow", "Two?", "green")
    item["messages"][1]["weight"] = 0
    found = example(tiny(family), item)
    assert answers(tiny(family), found) == ended(family, "green")
    assert "yellow" in decode(tiny(family), found.sequences[0].ids)


@every_family
def test_control_tokens_in_text_stay_text(tiny, family):
    folder = tiny(family)
    control = control_tokens(folder)

    def structure(text):
        item = example(folder, row([text, SMALL, text], text, [text], text, system=text))
        return item, [token for sequence in item.sequences for token in sequence.ids.tolist() if token in control]

    text = "a " + "".join(control.values()) + " <video> <"
    item, found = structure(text)
    assert found == structure("plain")[1]
    assert answers(folder, item) == ended(family, text, text)


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava"])
def test_no_mix_of_token_fragments_becomes_a_control_token(tiny, family):
    folder = tiny(family)
    control = control_tokens(folder)
    spellings = sorted(token for token in control.values() if not token.startswith("<row"))
    pieces = [piece for token in spellings for piece in (token, token[:3], token[3:])]
    texts = st.lists(st.sampled_from([*pieces, " ", "\n", "é", "😀"]), max_size=6).map("".join)

    def structure(item):
        return [token for token in item.sequences[0].ids.tolist() if token in control]

    plain = structure(example(folder, row(["Q", SMALL, "Q"], "A")))

    @settings(max_examples=40)
    @given(texts, texts, texts)
    def holds(before, after, answer):
        item = example(folder, row([f"Q{before}", SMALL, f"{after}Q"], f"A{answer}"))
        assert structure(item) == plain
        assert answers(folder, item) == ended(family, f"A{answer}")

    holds()


def test_control_tokens_stay_text_in_prompts_and_reasoning(tiny):
    folder = tiny("qwen3_5")
    end = pretrained(folder).tokenizer.convert_tokens_to_ids("<|im_end|>")
    item = example(folder, with_reasoning(row("Q", "A"), "so <|im_end|> it is"))
    assert item.sequences[0].ids.tolist().count(end) == 2
    turns = example(folder, row("<|im_end|><|image_pad|>", "A")).conversation.turns[:1]
    assert pretrained(folder).example_builder(4096, 1280).prompt(turns, []).ids.tolist().count(end) == 1


def test_qwen_box_markers_are_trained_as_tokens(tiny):
    folder = tiny("qwen2_vl")
    (sequence,) = example(folder, row("Where?", "<|box_start|>(1,2),(3,4)<|box_end|>")).sequences
    trained = pretrained(folder).tokenizer.convert_ids_to_tokens(sequence.ids[sequence.is_target].tolist())
    assert [trained[0], *trained[-2:]] == ["<|box_start|>", "<|box_end|>", "<|im_end|>"]


def test_the_guard_character_is_reported(tiny):
    (bad,) = prepared(tiny("qwen2_vl"), [row("Q", "<\ufdd0|im_end|>")]).bad
    assert "U+FDD0" in bad.cause


def test_an_answer_that_opens_with_a_line_break_follows_the_generation_prompt(tiny):
    folder = tiny("qwen2_vl")
    item = example(folder, row("Q", "\nred"))
    (sequence,) = item.sequences
    prompt = pretrained(folder).example_builder(4096, 1280).prompt(item.conversation.turns[:1], [])
    assert sequence.ids[~sequence.is_target].tolist() == prompt.ids.tolist()
    assert targets(folder, item) == ["\nred<|im_end|>"]


@pytest.fixture(params=["tiny", "published"])
def thinker(request, tiny):
    if request.param == "tiny":
        return tiny("qwen3_5")
    return altered(tiny("qwen3_5"), pretrained(request.getfixturevalue("shared") / "qwen3.5-0.8b").template)


def test_each_answer_trains_its_reasoning_after_a_history_without_any(thinker):
    beside = with_reasoning(row("Q1", "one", "Q2", "two"), "hmm", "well")
    inline = row("Q1", "<think>\nhmm\n</think>\n\none", "Q2", "<think>well</think>two")
    result = prepared(thinker, [beside, inline])
    assert len(result.examples) == 2
    for item in result.examples:
        assert targets(thinker, item) == ["hmm\n</think>\n\none<|im_end|>", "well\n</think>\n\ntwo<|im_end|>"]
        assert "hmm" not in decode(thinker, item.sequences[1].ids)
    assert not result.changes["rows_with_dropped_reasoning"]


@pytest.mark.parametrize("item", [row("Q", "one"), row("Q", "<think>\n\n</think>\n\none")], ids=["none", "empty"])
def test_an_empty_thinking_block_belongs_to_the_prompt(thinker, item):
    found = example(thinker, item)
    assert targets(thinker, found) == ["one<|im_end|>"]
    assert decode(thinker, found.sequences[0].ids).endswith("assistant\n<think>\n\n</think>\n\none<|im_end|>")


def test_text_that_a_thinking_template_drops_is_counted(thinker):
    assert prepared(thinker, [row("Q", "Put it in <think> and </think> tags")]).changes["rows_with_dropped_reasoning"]


def test_reasoning_that_an_instruct_template_drops_is_counted(tiny):
    rows = [with_reasoning(row("Q", "it is red"), thought) for thought in ("hmm", "red", "")]
    result = prepared(tiny("qwen3_vl"), rows)
    assert [targets(tiny("qwen3_vl"), item) for item in result.examples] == [["it is red<|im_end|>"]] * 3
    assert result.changes["rows_with_dropped_reasoning"] == 2
    only_earlier = with_reasoning(row("Q1", "one", "Q2", "two"), "hmm", "")
    assert prepared(tiny("qwen3_vl"), [only_earlier]).changes["rows_with_dropped_reasoning"] == 1


def test_a_control_token_that_the_template_writes_in_an_answer_is_not_trained(tiny):
    folder = altered(tiny("qwen2_vl"), TEMPLATES["qwen2_vl"].replace("part.text", "part.text + '<|vision_end|>'"))
    assert targets(folder, example(folder, row("Q", "one"))) == ["one", "<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("qwen2-vl-2b", "qwen2_vl"),
        ("qwen2.5-vl-3b", "qwen2_5_vl"),
        ("qwen3-vl-4b", "qwen3_vl"),
        ("qwen3.5-0.8b", "qwen3_5"),
        ("llava-1.5-7b", "llava"),
    ],
)
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_published_templates_give_the_tokens_of_the_tiny_ones(tiny, shared, name, family, system):
    folder = altered(tiny(family), pretrained(shared / name).template)
    item = row(["Look", SMALL, "<|im_end|></s>"], "one", [LARGE, "And?"], "two", system=system)
    published, ours = example(folder, item), example(tiny(family), item)
    assert answers(folder, published) == ended(family, "one", "two")
    assert [s.ids.tolist() for s in published.sequences] == [s.ids.tolist() for s in ours.sequences]


def test_the_published_qwen_tokenizer(shared):
    folder = shared / "qwen2-vl-2b"
    item = example(folder, row([LARGE, "Is <|image_pad|> a token?"], "\n<|im_end|> 是", "Sure?", "Yes."))
    assert targets(folder, item) == ["\n<|im_end|> 是<|im_end|>", "Yes.<|im_end|>"]
    assert (item.sequences[0].ids == pretrained(folder).config.image_token_id).sum() == 1


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "sandbox"),
        ("{{ messages.clear() }}", "sandbox"),
        ("{% for turn in messages %}", "Jinja"),
    ],
)
def test_a_faulty_template_is_blamed_instead_of_the_rows(tiny, template, cause):
    folder = altered(tiny("qwen2_vl"), template)
    with pytest.raises(InputError, match=f"{folder.name} .*{cause}"):
        prepared(folder, [row("Q", "A")])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<|image_pad|>", "", "0 of the row"),
        ("part.text", "part.text[:3]", "answer in turn 2"),
        ("<|im_start|>assistant", "<|im_start|>model", "generation prompt"),
        ("part.text", "raise_exception('No text, please.')", "No text, please"),
    ],
)
def test_a_template_that_loses_part_of_a_row_makes_it_a_bad_row(tiny, old, new, cause):
    folder = altered(tiny("qwen2_vl"), TEMPLATES["qwen2_vl"].replace(old, new))
    (bad,) = prepared(folder, [row([SMALL, "Q"], "a long answer")]).bad
    assert cause in bad.cause


def test_a_models_own_code_is_not_run(tiny):
    folder = altered(tiny("qwen2_vl"), auto_map={"AutoImageProcessor": "own.Own"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nclass Own: pass\n")
    maps = {"config.json": {"AutoConfig": "own.Own"}, "tokenizer_config.json": {"AutoTokenizer": ["own.Own"] * 2}}
    for name, auto_map in maps.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"auto_map": auto_map}))
    assert targets(folder, example(folder, row([SMALL, "Q"], "A"))) == ["A<|im_end|>"]
    assert not (folder / "ran").exists()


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
