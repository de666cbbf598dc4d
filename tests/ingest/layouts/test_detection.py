import json

import datasets
import pytest
from support.reader_samples import PNG, QA, chat, jsonl, write

from mlx_vlmtrain.data.boxes import Box
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.ingest.layouts.detection import DEFAULT_PROMPT

CAT = Box("cat", (10, 20, 40, 60))
XYXY = ReadOptions(box_format="xyxy")
ROW = {"image": "a.png", "boxes": [[10, 20, 40, 60]], "labels": ["cat"]}


def coco(count=2, **changes):
    cat = {"image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40], "segmentation": [[1.5] * 40]}
    return {
        "images": [{"id": i, "file_name": f"{i}.png", "width": 100, "height": 80} for i in range(1, count + 1)],
        "annotations": [cat, cat | {"iscrowd": 1}],
        "categories": [{"id": 7, "name": "cat"}],
    } | changes


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("count", [2, 4500])
def test_coco_files_of_any_size(tmp_path, monkeypatch, count, indent):
    monkeypatch.setattr("mlx_vlmtrain.system.limits.MAX_ROW_VALUES", 1000)
    write(tmp_path / "val2017/1.png", PNG)
    source = read(write(tmp_path / "annotations/instances_val2017.json", json.dumps(coco(count), indent=indent)))
    assert (len(source.rows), source.bad) == (count, [])
    first, empty = source.rows[:2]
    assert (first.annotation.boxes, first.annotation.crowds, first.annotation.size) == ((CAT,), (CAT,), (100, 80))
    assert (first.turns[0].text, first.images[0].read(), empty.annotation.boxes) == (DEFAULT_PROMPT, PNG, ())


def test_coco_faults_name_the_image(tmp_path):
    good = coco()["annotations"][0]
    annotations = [good | {"category_id": 8}, good | {"image_id": 9}, good | {"image_id": 2, "bbox": [5, 5, 0, 3]}]
    source = read(write(tmp_path / "c.json", json.dumps(coco(3, annotations=annotations))))
    assert [str(row.where) for row in source.rows] == ["c.json image 3"]
    assert [(str(bad.where)[-1], bad.kind) for bad in source.bad] == [
        ("1", "invalid box"),
        ("2", "invalid box"),
        ("9", "missing image"),
    ]


@pytest.mark.parametrize("as_list", [False, True])
def test_class_names_inside_objects(tmp_path, as_list):
    cells = {"bbox": datasets.List(datasets.Value("float32")), "category": datasets.ClassLabel(names=["dog", "cat"])}
    feature = datasets.List(cells) if as_list else {key: datasets.List(cell) for key, cell in cells.items()}
    objects = [[{"bbox": [10, 20, 30, 40], "category": 1}], []]
    if not as_list:
        objects = [{key: [item[key] for item in row] for key in cells} for row in objects]
    features = datasets.Features(image=datasets.Value("string"), objects=feature)
    dataset = datasets.Dataset.from_dict({"image": ["a.png", "b.png"], "objects": objects}, features)
    dataset.to_parquet(tmp_path / "d.parquet")
    for data in (dataset, dataset.to_iterable_dataset(), tmp_path / "d.parquet"):
        assert [row.annotation.boxes for row in read(data, ReadOptions(box_format="xywh")).rows] == [(CAT,), ()]


def test_class_names_from_a_dataset_card(tmp_path):
    jsonl(tmp_path / "d.jsonl", {"image": "a.png", "objects": {"bbox": ROW["boxes"], "category": [0]}})
    category = {"name": "category", "dtype": {"class_label": {"names": {"0": "cat"}}}}
    info = {"features": [{"name": "objects", "sequence": [{"name": "bbox", "sequence": "float32"}, category]}]}
    write(tmp_path / "README.md", f"---\nconfigs: [{{data_files: d.jsonl}}]\ndataset_info: {json.dumps(info)}\n---")
    assert read(tmp_path, XYXY).rows[0].annotation.boxes == (CAT,)


def test_boxes_in_a_csv_file(tmp_path):
    path = write(tmp_path / "d.csv", 'image,boxes,labels\na.png,"[[10, 20, 40, 60]]","[\'cat\']"\nb.png,[],[]\n')
    source = read(path, ReadOptions(prompt="Find pets.", box_format="xyxy"))
    assert [(row.turns[0].text, row.annotation.boxes) for row in source.rows] == [
        ("Find pets.", (CAT,)),
        ("Find pets.", ()),
    ]


def test_the_format_is_never_guessed():
    with pytest.raises(InputError, match=r"row 2: .*box_format"):
        read([ROW | {"boxes": [], "labels": []}, ROW])


def test_boxes_beside_a_written_answer_are_only_fields():
    (row,) = read([ROW | QA]).rows
    assert (row.annotation, row.turns[-1].text, row.fields["boxes"]) == (None, "A", ROW["boxes"])
    assert read([ROW | QA], ReadOptions({"boxes": "boxes"}, box_format="xyxy")).rows[0].annotation.boxes == (CAT,)


@pytest.mark.parametrize(
    ("question", "answer", "refs", "labels", "inline"),
    [
        ("Find <ref-object>.", "<bbox><bbox>", ["cats"], ["cats", "cats"], False),
        ("Find.", "<ref-object><bbox>, <ref-object><bbox>", ["a", "b"], ["a", "b"], False),
        ("Find.", '{"bbox_2d": <bbox>, "label": "<ref-object>"}' * 2, ["a", "b"], ["a", "b"], False),
        ("What is in <bbox>?", "<ref-object>, as in <bbox>", ["a"], ["a", "a"], True),
    ],
)
def test_ms_swift_tags(question, answer, refs, labels, inline):
    (row,) = read([chat(question, answer, image="a.png", objects={"ref": refs, "bbox": ROW["boxes"] * 2})]).rows
    assert row.annotation.boxes == tuple(CAT._replace(label=label) for label in labels)
    assert row.annotation.inline == inline


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW | {"boxes": [[40, 20, 10, 60]]}, "no area"),
        (ROW | {"boxes": [[1, 2, 3]]}, "four finite"),
        (ROW | {"boxes": [[1, 2, float("nan"), 9]]}, "four finite"),
        (ROW | {"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "looks like fractions"),
        (ROW | {"labels": ["cat", "dog"]}, "one for each box"),
        (ROW | {"labels": [None]}, "the label None"),
        (ROW | {"boxes": None}, "is blank"),
        (ROW | {"image": ["a.png", "b.png"]}, "2 images"),
        ({"image": "a.png", "objects": {"category": ["cat"]}}, "no `bbox`"),
        (chat("Q", "<bbox><bbox>", image="a.png", objects={"ref": [], "bbox": ROW["boxes"]}), "2 <bbox> tags"),
    ],
)
def test_invalid_boxes_are_bad_rows(row, cause):
    source = read([ROW, row], XYXY)
    assert [str(bad.where) for bad in source.bad] == ["row 2"]
    assert cause in str(source.bad[0])


@pytest.mark.parametrize(("form", "box"), [("xywh", [10, 20, 30, 40]), ("cxcywh", [25, 40, 30, 40])])
def test_each_format_gives_the_same_corners(form, box):
    assert read([ROW | {"boxes": [box]}], ReadOptions(box_format=form)).rows[0].annotation.boxes == (CAT,)


def test_coco_images_that_share_an_id(tmp_path):
    source = read(write(tmp_path / "c.json", json.dumps(coco(images=coco(1)["images"] * 2))))
    assert [bad.kind for bad in source.bad] == ["ambiguous image"] * 2
