"""Everything in a row is used, or is bookkeeping, or is named."""

import re
from pathlib import Path

import pytest
from support.reader_samples import PNG, QA, answers, chat, named, outline, warnings, write

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

ONE = [("user", "<a.png>", "Q"), ("assistant", "A")]


def rows(*given, **options):
    return read(list(given), ReadOptions(**options))


def sheet(text, **options):
    return read(write(Path("rows.csv"), text), ReadOptions(**options))


def test_unused_columns_and_keys_are_named_unless_they_are_bookkeeping_or_empty():
    row = chat([{"type": "text", "text": "Q", "tone": "dry"}], "A", id=3, license="MIT", rating=4, notes="")
    row["messages"][0] |= {"id": 1, "mood": "calm"}
    assert named(rows(row)) == ["tone", "mood", "rating"]
    assert not warnings(rows(row, ignore=["tone", "mo*", "Rating"]))


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (QA | {"hint": "Look left."}, "hint"),
        (QA | {"sample_weight": 2}, "sample_weight"),
        (chat([{"type": "image", "image": "a.png", "crop": [0, 0, 2, 2]}], "A"), "crop"),
        (chat("Q", [{"type": "text", "text": "A", "loss_scale": 0}]), "loss_scale"),
        ({"image_id": 17, "question": "Q", "answer": "A"}, "image_id"),
        ({"path": "scans/17", "question": "Q", "answer": "A"}, "path"),
    ],
)
def test_what_would_change_the_result_stops_the_reading(row, name):
    with pytest.raises(InputError, match=f"ignore=.*{name}"):
        rows(row)
    assert answers(rows(row, ignore=[name])) == ["A"]


def test_a_row_with_its_picture_under_another_name_is_not_trained_blind():
    source = rows(QA, {"scan": "b.png", "question": "Q", "answer": "A"}, {"question": "Q", "answer": "A"})
    assert [row.kind for row in source.bad] == ["unread image"] and len(source.rows) == 2


@pytest.mark.parametrize(
    "marker",
    [
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<start_of_image>",
        "<|image|>",
        "[IMG]",
        "<|image_1|>\n",
        "<image 1>",
        "(<image>./</image>)\n",
    ],
)
def test_a_marker_in_any_spelling_is_the_image(marker):
    assert outline(rows(chat(f"Q{marker}", "A", image="a.png")).rows[0])[0] == ("user", "Q", "<a.png>")


@pytest.mark.parametrize(
    "text",
    ["<img>a.png</img>\nQ", "<|vision_start|>a.png<|vision_end|>Q", "![](a.png)\nQ", '<img src="a.png">Q', "a.png\nQ"],
)
def test_a_path_in_the_text_is_the_image(text):
    write(Path("a.png"), PNG)
    assert outline(rows(chat(text, "A")).rows[0]) == ONE


def test_a_mere_file_name_stays_text():
    assert outline(rows(chat("Rename b.png", "A")).rows[0])[0] == ("user", "Rename b.png")


def test_parts_may_keep_their_content_under_value():
    asked = [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "Q"}]
    assert outline(rows(chat(asked, [{"type": "text", "value": "A"}])).rows[0]) == ONE


@pytest.mark.parametrize(
    ("column", "meaning", "answer", "warns"),
    [
        ("transcription", None, "N\nG", False),
        ("labels", None, "N, G", False),
        ("answers", None, "N", False),
        ("answer", None, "N", True),
        ("answer", "lines", "N\nG", False),
    ],
)
def test_lists_of_texts(column, meaning, answer, warns):
    source = rows({"question": "Q", column: ["N", "G"]}, list_answers=meaning)
    assert (answers(source), "--list-answers" in warnings(source)) == ([answer], warns)


@pytest.mark.parametrize(
    "options", [{"choices": ["red", "blue"]}, {"options": "['A. red', 'B. blue']"}, {"A": "red", "B": "blue", "C": ""}]
)
def test_options_follow_the_question(options):
    source = rows(QA | options | {"answer": "B"})
    assert outline(source.rows[0]) == [("user", "<a.png>", "Q\nA. red\nB. blue"), ("assistant", "B")]
    assert not warnings(source)


def test_numbered_options_become_letters_only_when_their_start_is_known():
    def asked(*numbers, **options):
        return answers(rows(*(QA | {"choices": ["x", "y", "z"], "answer": n} for n in numbers), **options))

    assert (asked(0, 2), asked(1, 3), asked(1, 2, first_option=1)) == (["A", "C"], ["A", "C"], ["A", "B"])
    with pytest.raises(InputError, match="first_option"):
        asked(1, 2)


def test_a_column_of_reasoning_goes_with_the_answer():
    assert rows(QA | {"thinking": "because"}).rows[0].turns[-1].reasoning == "because"


@pytest.mark.parametrize(
    ("column", "names"), [("split", ("train", "val", "test")), ("Usage", ("Training", "dev", "PublicTest"))]
)
def test_a_column_gives_the_splits(column, names):
    given = [QA | {column: name, "answer": name} for name in names] + [QA | {column: names[2], "answer": ""}]
    source = rows(*given)
    assert (answers(source), answers(source.validation)) == ([names[0]], [names[1]])
    assert re.search("2 rows .*'test'", source.description)
    assert answers(read(given, validation=True)) == [names[1]]
    assert len(rows(*given, split="test").bad) == 1
    assert len(rows(*given, ignore=[column]).rows) == 3


def test_a_column_of_other_words_gives_no_splits():
    assert len(rows(QA | {"split": "easy", "type": "train"}, QA | {"split": "hard", "type": "bus"}).rows) == 2


def test_blank_cells_under_a_picture_need_a_choice():
    text = "image,question,answer\na.png,Shop?,A\n,Total?,B\nb.png,Shop?,C\n,Total?,D\n"
    with pytest.raises(InputError, match=r"rows\.csv:3.*blank_images=.above."):
        sheet(text)
    assert [Path(row.images[0].name).stem for row in sheet(text, blank_images="above").rows] == list("aabb")
    assert [len(row.images) for row in sheet(text, blank_images="none").rows] == [1, 0, 1, 0]


@pytest.mark.parametrize("header", ["image,answer", "scan,markdown"])
@pytest.mark.parametrize(
    "table", ["| text | label |\n|---|---|\n| a | b |", "Items\n\ntext | label | class\na | b | c", "text,label\na,b"]
)
def test_a_table_inside_a_cell_is_not_the_header(header, table):
    assert answers(sheet(f'{header}\na.png,"{table}"\nb.png,"{table}"\n', prompt="Q")) == [table] * 2


def test_numbers_inside_a_json_answer_keep_their_spelling():
    file = write(Path("rows.jsonl"), '{"question": "Q", "answer": {"total": 1.50, "items": [1e3, 2]}}')
    assert answers(read(file)) == ['{"total": 1.50, "items": [1e3, 2]}']


def test_a_mistyped_split_costs_no_row_unless_that_is_meant():
    marked = [QA | {"answer": split, "split": split} for split in ("train", "ｔｒａｉｎ", "val", "trian")]
    with pytest.raises(InputError, match="'trian'"):
        rows(*marked)
    assert answers(rows(*marked, split="train")) == ["train", "ｔｒａｉｎ"]
