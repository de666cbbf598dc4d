"""A source says which files and options it used, and an adapter's columns and subset apply where they exist."""

import json

import pytest
from support.reader_samples import PNG, QA, answers, chat, jsonl, write

from mlx_vlmtrain.ingest import Purpose, ReadOptions, RowKind, read

TEXT = {"question": "Q", "answer": "A", "system": "S"}
BOXES = {"image": PNG, "question": "Q", "system": "S"}
ALL = ReadOptions(prompt="P", system="S", box_format="xyxy", box_frame="stored", encoding="utf-8")
CARD = """---
configs: [{config_name: a, data_files: a.jsonl, default: true}, {config_name: b, data_files: b.jsonl}]
---"""


@pytest.mark.parametrize(
    ("row", "used"),
    [
        (TEXT, set()),
        (TEXT | {"system": ""}, {"system"}),
        ({"messages": [{"role": "system", "content": "S"}, *chat("Q", "A")["messages"]]}, set()),
        (TEXT | {"image": "a.png"}, {"image_root"}),
        (TEXT | {"image": PNG, "question": ""}, {"prompt"}),
        (chat("<image>", "A", image=PNG, system="S"), {"prompt"}),
        (BOXES | {"boxes": [[1, 2, 3, 4]], "labels": ["cat"]}, {"box_format", "box_frame"}),
        (BOXES | {"objects": {"bbox": [[1, 2, 3, 4]], "ref": ["cat"], "bbox_type": "real"}}, {"box_frame"}),
        ({"image": PNG, "system": "S", "boxes": [], "labels": []}, {"prompt", "box_format", "box_frame"}),
    ],
)
def test_used_options(row, used):
    source = read([TEXT, row], ALL)
    assert (source.bad, source.used_options, source.files) == ([], used, ())


def test_each_split_has_its_own_files_and_options(tmp_path):
    train = jsonl(tmp_path / "train/d.jsonl", TEXT)
    write(tmp_path / "val/a.png", PNG)
    caption = write(tmp_path / "val/a.txt", "A")
    source = read(tmp_path, ALL)
    assert (source.files, source.used_options) == ((train,), {"encoding"})
    assert source.validation.files == (caption,)
    assert source.validation.used_options == {"encoding", "prompt", "system", "image_root"}


def test_a_trained_subset_applies_where_it_is(tmp_path):
    for name in "ab":
        jsonl(tmp_path / f"card/{name}.jsonl", TEXT | {"answer": name})
        jsonl(tmp_path / f"folders/{name}/d.jsonl", TEXT | {"answer": name})
    card = write(tmp_path / "card/README.md", CARD)
    for data in (tmp_path / "card", tmp_path / "folders"):
        source = read(data, ReadOptions(trained_subset="b"))
        assert (answers(source), source.used_options) == (["b"], {"subset", "encoding"})
        assert answers(read(data, ReadOptions(subset="a", trained_subset="b"))) == ["a"]
    for data in (tmp_path / "card", tmp_path / "card/a.jsonl", tmp_path / "folders/a"):
        assert answers(read(data, ReadOptions(trained_subset="other"))) == ["a"]
    assert read(card.parent).files == (card, card.parent / "a.jsonl")


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"Ask": "q", "reply": "a", **QA}, {}, ["q", "a"]),
        ({"reply": "a", **QA}, {}, ["Q", "a"]),
        (QA, {}, ["Q", "A"]),
        ({"ask": "q", "reply": "a", **QA}, {"answer": "answer"}, ["q", "A"]),
        ({"ask": "q", **QA}, {"answer": "ask"}, ["Q", "q"]),
    ],
)
def test_trained_columns_apply_where_they_are(tmp_path, row, columns, expected):
    options = ReadOptions(columns, trained_columns={"question": "ask", "answer": "reply", "image": "front+back"})
    table = f"A title, dated\n{','.join(row)}\n{','.join(row.values())}"
    for data in ([row], write(tmp_path / "d.csv", table), write(tmp_path / "d.json", json.dumps({"rows": [row]}))):
        (found,) = read(data, options).rows
        assert ([turn.text for turn in found.turns], len(found.images)) == (expected, 1)


@pytest.mark.parametrize("kind", [RowKind.SUPERVISED, RowKind.PREFERENCE, RowKind.PROMPT_ONLY])
@pytest.mark.parametrize("purpose", list(Purpose))
def test_only_training_refuses_a_kind_of_row_and_only_some_purposes_keep_both_sides(kind, purpose):
    pair = {"question": "Q", "chosen": "A", "rejected": "B"}
    source = read([TEXT, pair], ReadOptions(row_kind=kind, purpose=purpose))
    rejected = {row.where.row: row.rejected and row.rejected.text for row in source.rows}
    if purpose is Purpose.TRAIN and kind is not RowKind.PROMPT_ONLY:
        assert rejected == ({1: None} if kind is RowKind.SUPERVISED else {2: "B"})
    else:
        assert rejected == {1: None, 2: "B" if purpose in (Purpose.COLLATE, Purpose.JUDGE) else None}


def test_a_named_column_is_used_only_where_it_is():
    options = ReadOptions(trained_columns={"answer": "reply", "question": "ask"})
    assert read([{"question": "Q", "reply": "A"}], options).used_roles == {"answer"}
