import re
from pathlib import Path

import pytest
from support.reader_samples import PNG, QA, answers, boxes, chat, jsonl, outline, write

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, RowKind, read
from mlx_vlmtrain.media.image_sources import Video

MANUAL = (Path(__file__).parents[3] / "docs/data.md").read_text()
EXAMPLES, MEDIA, PAIRS, DETECTION = (
    re.findall(r"```(\w+)\n(.*?)```", MANUAL.split(f"\n## {title}\n")[1].split("\n## ")[0], re.DOTALL)
    for title in ("Layouts", "Video and documents", "Preference pairs", "Detection")
)
ONE = [("user", "<a.png>", "Q"), ("assistant", "A")]
SLOT = {"type": "image"}


def text(value):
    return {"type": "text", "text": value}


def only(row, **options):
    source = read([row], ReadOptions(**options))
    assert not source.bad
    return source.rows[0]


def documented(folder, kind, body):
    """Writes the example to disk, beside a picture."""
    if kind != "text":
        write(folder / "cat.jpg", PNG)
        return write(folder / f"data.{kind}", body)
    for line in body.splitlines():
        name, _, content = line.partition("  ")
        write(folder / name, content.strip() or PNG)
    return folder / "pets"


def test_no_example_in_the_manual_goes_untested():
    assert MANUAL.count("```") == 2 * len([*EXAMPLES, *MEDIA, *PAIRS, *DETECTION])


@pytest.mark.parametrize(("kind", "body"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_documented_example_is_the_same_conversation(tmp_path, kind, body):
    prompt = None if "What is this?" in body else "What is this?"
    source = read(documented(tmp_path, kind, body), ReadOptions(prompt=prompt))
    assert not source.unused_inputs.warnings()
    assert not source.bad
    assert outline(source.rows[0]) == [("user", "<cat.jpg>", "What is this?"), ("assistant", "A cat.")]
    assert source.rows[0].images[0].read() == PNG


@pytest.mark.parametrize(("kind", "body"), MEDIA, ids=range(len(MEDIA)))
def test_every_documented_video_and_document(tmp_path, kind, body):
    source = read(documented(tmp_path, kind, body), ReadOptions(prompt="What is this?"))
    assert not source.unused_inputs.warnings()
    assert not source.bad
    for row in source.rows:
        (shown,) = row.images
        assert (isinstance(shown, Video), row.turns[0].text) == (".pdf" not in body, "What is this?")
    assert source.rows[0].turns[1].text == "A cat."


@pytest.mark.parametrize(("kind", "body"), PAIRS, ids=range(len(PAIRS)))
def test_every_documented_pair(tmp_path, kind, body):
    source = read(write(tmp_path / f"data.{kind}", body), ReadOptions(row_kind=RowKind.PREFERENCE))
    assert set(answers(source)) == {"A cat."}
    for row in source.rows:
        assert (outline(row)[0], row.rejected.text) == (("user", "<cat.jpg>", "What is this?"), "A dog.")


@pytest.mark.parametrize(("kind", "body"), DETECTION, ids=range(len(DETECTION)))
def test_every_documented_box(tmp_path, kind, body):
    needs_format = kind == "jsonl" and '"ref"' not in body
    source = read(documented(tmp_path, kind, body), ReadOptions(box_format="xywh" if needs_format else None))
    assert source.rows and not source.bad
    assert all(boxes(row, 100, 80) == [("cat", 10, 20, 40, 60)] for row in source.rows)


@pytest.mark.parametrize("key", ["image", "images", "Image Path", "scan"])
@pytest.mark.parametrize("value", ["a.png", ["a.png"], {"bytes": None, "path": "a.png"}])
def test_one_image_under_any_name_as_a_value_or_a_list(key, value):
    assert outline(only(chat("Q", "A", **{key: value}))) == ONE


def test_types_and_layouts_may_vary_inside_a_file(tmp_path):
    rows = [chat("Q", "A", image="a.png"), chat([SLOT, text("Q")], [text("A")], image=["a.png"]), QA]
    assert [outline(row) for row in read(jsonl(tmp_path / "d.jsonl", *rows)).rows] == [ONE] * 3


@pytest.mark.parametrize(
    "row",
    [
        chat([{"type": "image", "text": None}, {"type": "text", "text": "Q", "image": None}], "A", images=["a.png"]),
        chat([{"image": "a.png"}, {"text": "Q"}], "A"),
        chat([{"type": "image", "image": "a.png"}, text("Q")], "A", images=["./a.png"]),
        chat("<image>\r\nQ", "A", image="a.png", images=["a.png"]),
        {"messages": '[{"role": "User", "content": "Q"}, {"role": "assistant", "content": "A"}]', "image": "a.png"},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}, "image": "a.png"},
        {"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}, {"role": "assistant", "content": "A"}]},
        QA | {"label": True, "rejected_response": None, "videos": []},
    ],
)
def test_quirks(row):
    assert outline(only(row)) == ONE


@pytest.mark.parametrize("columns", [{}, {"images": None}, {"images": []}, {"image": ""}, {"image": float("nan")}])
def test_rows_with_no_image(columns):
    assert outline(only(chat("Q", "A", **columns))) == [("user", "Q"), ("assistant", "A")]


def test_tags_that_are_only_text():
    literal = "<image> <|image_pad|> <|im_end|>"
    row = only(chat([text(literal)], [text("<image>")], image="a.png"))
    assert outline(row) == [("user", "<a.png>", literal), ("assistant", "<image>")]
    assert only(chat([SLOT], "<image> <video>", image="a.png")).turns[1].text == "<image> <video>"
    assert only(chat("<image>Q", "<video>", image="a.png")).turns[1].text == "<video>"


def test_images_fill_their_placeholders_in_order():
    row = only(chat("Q\n<image>", "A", "<image>\nand\n<image>", "B", images=["1.png", "2.png", "1.png"]))
    assert outline(row)[::2] == [("user", "Q", "<1.png>"), ("user", "<2.png>", "and", "<1.png>")]


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (chat("<image>" * 3, "A", images=list("abcd")), "placeholder mismatch"),
        (chat([SLOT], "A"), "placeholder mismatch"),
        (chat([{"image": "a.png"}], "A", images=["b.png"]), "placeholder mismatch"),
        (chat("Q", "use <image>", image="a.png"), "ambiguous placeholder"),
        (chat("Q", "A", image="a.png", images=["b.png"]), "ambiguous columns"),
        (chat("Q"), "no answer"),
        (chat("Q", " "), "no answer"),
        (chat("Q", "A", "Q"), "no answer"),
        ({"image": "a.png", "question": "Q", "label": "not the answer"}, "no answer"),
        (chat(None, "A", image="a.png"), "no question"),
        (chat("Q", "A\0"), "invalid text"),
        (QA | {"question": ""}, "no question"),
        ({"messages": [{"role": "robot", "content": "Q"}]}, "unknown role"),
        (chat([{"type": "audio", "audio": "a.wav"}], "A"), "unsupported content"),
        ({"messages": [{"role": "assistant", "content": "A", "tool_calls": [{}]}]}, "unsupported content"),
        (chat("Q", "\ud83d"), "invalid text"),
        (chat("\ufdd0", "A"), "invalid text"),
        (chat("Q" * 2_000_001, "A"), "row too large"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference row"),
        (chat("Q", "A", rejected_response="B"), "preference row"),
        (chat("Q", "A", label=False), "preference row"),
        (chat("Q", "A", kto_tag="False"), "preference row"),
        ({"prompt": "Q", "completion": "A", "label": False}, "preference row"),
        ('{"question": "Q", "answer": "A"', "broken JSON"),
        ('{"question": "Q", "answer": "A", "answer": "B"}', "broken JSON"),
        ('{"a":' * 70 + "1" + "}" * 70, "row too deep"),
        ("7", "not a row"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_rows_are_reported_by_line(tmp_path, row, kind):
    source = read(jsonl(tmp_path / "d.jsonl", QA | {"label": "x"}, "", row, QA))
    assert [(str(bad.where), bad.kind) for bad in source.bad] == [("d.jsonl:3", kind)]
    assert [str(row.where) for row in source.rows] == ["d.jsonl:1", "d.jsonl:4"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"train": "false"}])
def test_weights_and_reasoning(mark):
    row = chat("Q", "A", "R", "B")
    row["messages"][1] |= mark
    row["messages"][3]["reasoning_content"] = "because"
    turns = only(row).turns
    assert [turn.is_target for turn in turns] == [False, False, False, True]
    assert turns[3].reasoning == "because"
    row["messages"][3]["weight"] = 0
    assert read([row]).bad[0].kind == "no answer"


def test_alpaca_history_input_and_system():
    row = {"instruction": "Q", "input": "I", "output": "A", "history": [["H", "h"]], "system": "S", "image": "a.png"}
    expected = [("system", "S"), ("user", "<a.png>", "H"), ("assistant", "h"), ("user", "Q\nI"), ("assistant", "A")]
    assert outline(only(row, system="other")) == expected
    assert outline(only(QA, system="other"))[0] == ("system", "other")


def test_kinds_of_answers(tmp_path):
    row = only({"question": "Q", "answers": ["b", "a", "a", "c"], "id": 7, "blob": b"x", "long": "x" * 9999})
    assert (row.turns[1].text, row.other_answers, row.fields) == ("a", ("b", "c"), {"id": 7})
    cells = ["1.50", "0", "false", '{"é": 1}', "[1, 2]"]
    path = jsonl(tmp_path / "d.jsonl", *(f'{{"question": "Q", "label": {cell}}}' for cell in cells))
    assert answers(read(path)) == cells


def test_options_settle_what_cannot_be_detected(tmp_path):
    row = {"front": "a.png", "back": "b.png", "Ask": "Q", "reply": "A"}
    found = only(row, columns={"image": "front+back", "question": "ask", "answer": "reply"}, image_root=tmp_path)
    assert [image.name for image in found.images] == [str(tmp_path / "a.png"), str(tmp_path / "b.png")]
    assert outline(only({"image": "a.png", "caption": "A"}, prompt="Q")) == ONE
    pair = {"image": "a.png", "prompt": "Q", "chosen": "A", "rejected": "B"}
    assert outline(only(pair, columns={"answer": "chosen"})) == ONE


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"image": "a.png", "caption": "A"}, {}, "prompt"),
        ({"image": "a.png", "question": "Q", "label": "A", "text": "B"}, {}, "columns=.*label"),
        ({"front": "a.png", "back": "b.png", "question": "Q", "answer": "A"}, {}, "columns=.*back"),
        ({"x": 1}, {}, "'x'"),
        (QA, {"image": "nope"}, "no column 'nope'"),
        (QA, {"picture": "image"}, "unknown role"),
    ],
)
def test_unclear_columns_stop_the_reading(row, columns, message):
    with pytest.raises(InputError, match=message):
        read([row], ReadOptions(columns=columns))


def test_numbered_image_columns_are_in_numeric_order():
    row = only(chat("Q", "A", image_10="c.png", image_2="b.png", image_1="a.png"))
    assert outline(row)[0] == ("user", "<a.png>", "<b.png>", "<c.png>", "Q")
