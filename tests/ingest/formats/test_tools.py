"""A label of one kind is never trained as another, whichever tool wrote it."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tool_samples
from support.reader_samples import answers, boxes, jsonl, labelled, outline, tree, warnings
from support.tool_samples import BOX_WRITERS, HEIGHT, TAG_WRITERS, UNREAD, WIDTH

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

ASKED = ReadOptions(prompt="Q")
NAMES = st.sampled_from(["cup", "red mug", "Tür", "A&B"])
BOXES = st.tuples(NAMES, st.integers(2, 90), st.integers(2, 40), st.integers(100, 198), st.integers(50, 98))


def folder_of(files, pictures=("a.png", "b.png")):
    return tree(dict.fromkeys(pictures) | files, tempfile.mkdtemp(dir="."))


@pytest.mark.parametrize("write", BOX_WRITERS)
@settings(max_examples=6)
@given(st.lists(BOXES, min_size=1, max_size=3, unique_by=lambda box: box[1:]), st.lists(BOXES, max_size=1))
def test_boxes_are_read_as_they_were_drawn(write, first, second):
    files = write({"a.png": first, "b.png": second})
    folder = folder_of(files)
    source = read(folder / "Label.txt" if "Label.txt" in files else folder)
    assert not source.bad
    found = {Path(row.images[0].name).name: boxes(row, WIDTH, HEIGHT) for row in source.rows}
    assert found == {"a.png": first, "b.png": second}


@pytest.mark.parametrize("write", TAG_WRITERS)
@settings(max_examples=5)
@given(st.sets(NAMES, min_size=1), st.sets(NAMES, min_size=1))
def test_labels_of_whole_pictures_are_answers(write, first, second):
    source = read(folder_of(write({"a.png": sorted(first), "b.png": sorted(second)})), ASKED)
    assert labelled(source) == {"a.png": ", ".join(sorted(first)), "b.png": ", ".join(sorted(second))}
    assert not any(row.annotation for row in source.rows)


@pytest.mark.parametrize(("words", "files"), UNREAD)
def test_a_format_that_is_not_read_is_refused_and_its_file_or_tool_is_named(words, files):
    folder, first = folder_of(files), next(iter(files))
    with pytest.raises(InputError) as refusal:
        read(folder, ASKED)
    assert words in str(refusal.value) or Path(first).name in str(refusal.value)


@pytest.mark.parametrize(
    "files",
    [
        {f"{stem}.json": {"lines": [{"text": "EXIT", "box": [10, 20, 30, 60]}]} for stem in "ab"},
        {f"{stem}.json": {"found": [{"width": 10, "top": 3, "height": 10, "left": 4}]} for stem in "ab"},
        {"t.csv": tool_samples.table([("image", "question", "label"), ("a.png", "Q", '[{"rect": [1, 2, 3, 4]}]')])},
        {f"{stem}.txt": "10,20,30,20,30,60,10,60,EXIT" for stem in "ab"},
        {"t.csv": tool_samples.table([("image", "label"), ("a.png", '[{"x": 1, "y": 2, "w": 3, "h": 4}]')])},
        {"t.jsonl": '{"image": "a.png", "marks": [{"name": "cup", "bbox": [1, 2, 3, 4]}]}\n' * 2},
    ],
)
def test_boxes_are_trained_as_text_only_when_that_is_asked_for(files):
    folder = folder_of(files)
    with pytest.raises(InputError, match="to hold boxes") as refusal:
        read(folder, ASKED)
    column = str(refusal.value).split('"answer": "')[1].split('"')[0]
    assert answers(read(folder, ReadOptions(prompt="Q", columns={"answer": column})))


def test_flags_beside_shapes_are_named_and_can_be_chosen():
    files = tool_samples.labelme({"a.png": [("cup", 1, 2, 30, 40)], "b.png": []})
    folder = folder_of({name: document | {"flags": {"day": True, "wet": False}} for name, document in files.items()})
    assert "--columns answer=flags" in warnings(read(folder))
    assert answers(read(folder, ReadOptions(prompt="Q", columns={"answer": "flags"}))) == ["day", "day"]


def test_a_column_for_each_class():
    table = "filename, brick, tile, Unlabeled\na.png, 1, 0, 0\nb.png, 1, 1, 0\nc.png, 0, 0, 1\nd.png, 2, 0, 0\n"
    source = read(folder_of({"_classes.csv": table}, ("a.png", "b.png", "c.png", "d.png")), ASKED)
    assert [row.turns[-1].text for row in source.rows] == ["brick", "brick, tile"]
    assert [row.where.line for row in source.bad] == [4, 5]
    for name in ("label", "output", "text"):
        binary = folder_of({"t.csv": f"image,{name},difficult\na.png,1,0\nb.png,0,1\n"})
        assert answers(read(binary, ASKED)) == ["1", "0"]


def test_erniekit_rows():
    texts = [("Be brief.", "mask"), ("", "no_mask"), ("Read:", "mask"), ("EXIT", "no_mask"), ("And", "mask")]
    row = {"text_info": [{"text": text, "tag": tag} for text, tag in [*texts, ("this?", "mask"), ("IN", "no_mask")]]}
    row["image_info"] = [
        {"matched_text_index": index, "image_url": name} for index, name in ((2, "a.png"), (5, "b.png"))
    ]
    beyond = {"text_info": row["text_info"][2:4], "image_info": row["image_info"]}
    source = read(jsonl(folder_of({}) / "rows.jsonl", row | {"is_system": 1}, beyond))
    assert outline(source.rows[0]) == [
        ("system", "Be brief."),
        ("user", "<a.png>", "Read:"),
        ("assistant", "EXIT"),
        ("user", "And", "<b.png>", "this?"),
        ("assistant", "IN"),
    ]
    assert "matched_text_index is 2" in source.bad[0].cause


def test_xml_is_never_read_as_a_table():
    folder = folder_of({"labels.txt": '<?xml version="1.0"?><dataset><images/></dataset>'})
    with pytest.raises(InputError, match=r"XML .*<dataset>"):
        read(folder / "labels.txt")
