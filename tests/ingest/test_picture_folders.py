"""Folders are read as they lie on people's disks."""

import pytest
from support.reader_samples import labelled, named, outline, tree, warnings

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

PETS = {"1.png": "cat", "2.png": "dog"}


def folder(files, **options):
    return read(tree(files), ReadOptions(**{"prompt": "Q"} | options))


@pytest.mark.parametrize(
    ("train", "other", "validates"),
    [
        ("training_set/{}", "test_set/{}", False),
        ("training_set/training_set/{}", "test_set/test_set/{}", False),
        ("Training/{}", "Validation/{}", True),
        ("seg_train/{}", "seg_val/{}", True),
        ("trainset/{}", "valset/{}", True),
        ("pets/images/train2017/{}", "pets/images/val2017/{}", True),
        ("{}/train", "{}/val", True),
    ],
)
def test_a_split_is_never_taken_for_a_class(train, other, validates):
    files = [f"{train.format(label)}/{name}" for name, label in PETS.items()]
    source = folder([*files, f"{other.format('cat')}/3.png", f"{other.format('dog')}/4.png"])
    assert labelled(source) == PETS and not warnings(source)
    assert (source.validation and labelled(source.validation)) == (
        {"3.png": "cat", "4.png": "dog"} if validates else None
    )


@pytest.mark.parametrize("classes", [["bus", "car", "train"], ["car", "train"], ["test_tube", "train_station"]])
@pytest.mark.parametrize("within", ["", "train/"])
def test_a_class_is_never_taken_for_a_split(classes, within):
    source = folder([f"{within}{name}/{name}.png" for name in classes])
    assert labelled(source) == {f"{name}.png": name for name in classes}


def test_captions_in_a_folder_named_train_do_not_hide_the_others():
    source = folder({"bus/a.png": None, "bus/a.txt": "A", "train/b.png": None, "train/b.txt": "B"})
    assert labelled(source) == {"a.png": "A", "b.png": "B"}


def test_a_folder_beside_the_splits_is_named():
    source = folder(["train/cat/1.png", "train/dog/2.png", "unsorted/3.png", "README.md"])
    assert labelled(source) == PETS
    assert named(source) == ["unsorted/"]


def test_two_levels_of_classes_need_a_choice():
    files = ["monday/cat/1.png", "monday/dog/2.png", "friday/cat/3.png", "friday/dog/4.png"]
    with pytest.raises(InputError, match="answer=folder_2"):
        folder(files)
    assert labelled(folder(files, columns={"answer": "folder_2"})) == PETS | {"3.png": "cat", "4.png": "dog"}
    assert set(labelled(folder(files, columns={"answer": "folder_1"})).values()) == {"monday", "friday"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["images/1.png", "masks/1.png"], "like classes"),
        (["batch_1/1.png", "batch_2/2.png"], "like classes"),
        (["train/1.png", "test/2.png"], "no answers"),
        ({"a/1.png": None, "b/2.png": None, "labels.txt": "a/1.png\tcat"}, "ignore=.*labels.txt"),
        ({"a/1.png": None, "b/2.png": None, "annotations.xml": '<image name="1.png"/>'}, "annotations.xml names"),
        (["cat/train/1.png", "cat/val/2.png", "dog/3.png"], "dog is in no split"),
        ({"images/1.png": None, "masks/1.png": None, "text/1.txt": "A"}, "ignore=.*masks"),
    ],
)
def test_folders_that_are_not_plainly_classes_stop_the_reading(files, message):
    with pytest.raises(InputError, match=message):
        folder(files)


@pytest.mark.parametrize(
    "names", [("labels_v1", "labels_v2"), ("labels (1)", "labels (2)"), ("train_v1.1", "train_v1.2")]
)
def test_versions_of_a_table_are_not_joined(names):
    files = {f"{name}.csv": f"image,label\n1.png,{label}" for name, label in zip(names, ("dog", "cat"))}
    with pytest.raises(InputError, match="versions of one table"):
        folder(files)
    assert labelled(folder(files, ignore=[f"{names[0]}.csv"])) == {"1.png": "cat"}


def test_numbered_files_are_shards_unless_they_repeat_each_other():
    def table(numbers):
        return "image,label\n" + "".join(f"{number}.png,cat\n" for number in numbers)

    assert len(folder({"v2_part1.csv": table(range(5)), "v2_part2.csv": table(range(5, 9))}).rows) == 9
    with pytest.raises(InputError, match=r"v2_part2\.csv repeats 5 rows"):
        folder({"v2_part2.csv": table(range(9))})


@pytest.mark.parametrize(
    ("picture", "answer"),
    [
        ("{}.png", "{}.json"),
        ("img/{}.png", "key/{}.json"),
        ("img/{}.png", "{}.json"),
        ("{}.png", "labels/{}.png.json"),
        ("receipts/images/train/{}.png", "receipts/labels/train/{}.json"),
        ("train_images/{}.png", "train_labels/{}.json"),
    ],
)
def test_a_json_file_for_each_picture_is_its_answer(picture, answer):
    files = {picture.format(name): None for name in "ab"}
    files |= {
        answer.format("a"): '\ufeff{\r\n "shop": "Café",\r\n "total": 1.50\r\n}',
        answer.format("b"): {"shop": "B"},
    }
    source = folder(files)
    assert labelled(source) == {"a.png": '{"shop": "Café", "total": 1.50}', "b.png": '{"shop": "B"}'}
    assert not warnings(source)


def test_json_with_one_usual_key_among_others_is_trained_whole_until_a_key_is_chosen():
    files = {"a.png": None, "b.png": None} | {f"{name}.json": {"description": name, "price": 2} for name in "ab"}
    source = folder(files)
    assert labelled(source)["a.png"] == '{"description": "a", "price": 2}'
    assert "--columns answer=description" in warnings(source)
    assert labelled(folder(files, columns={"answer": "price"})) == {"a.png": "2", "b.png": "2"}
    assert not warnings(folder(files, columns={"answer": "json"}))


def test_a_json_file_may_hold_its_pictures_rows():
    rows = [{"question": "Q1", "answer": "A1"}, {"question": "Q2", "answer": "A2"}]
    source = folder({"a.png": None, "a.json": rows, "b.png": None, "b.json": rows[0], "c.png": None})
    assert [outline(row)[0] for row in source.rows] == [
        ("user", f"<{x}.png>", q) for x, q in zip("aab", ("Q1", "Q2", "Q1"))
    ]
    assert "'c.png'" in warnings(source)


def test_several_folders_of_answers_need_a_choice():
    files = {f"img/{n}.png": None for n in "ab"} | {
        f"{kind}/{n}.txt": kind for n in "ab" for kind in ("box", "entities")
    }
    with pytest.raises(InputError, match=r"columns=.*entities"):
        folder(files)
    source = folder(files, columns={"answer": "entities"})
    assert set(labelled(source).values()) == {"entities"} and "'box/'" in warnings(source)


def test_tables_of_single_pictures_are_not_taken_for_the_data():
    files = {name: None for name in ("img/a.png", "img/b.png")} | {f"box/{n}.csv": "1,2,3,4,TOTAL" for n in "ab"}
    source = folder(files | {f"key/{n}.json": {"total": n} for n in "ab"})
    assert labelled(source)["b.png"] == '{"total": "b"}' and "'box/'" in warnings(source)


def test_pictures_and_answers_without_partners_are_bad_rows():
    source = folder(dict.fromkeys(["img/a.png", "img/b.png", "img/c.png"]) | {f"key/{n}.json": {"x": 1} for n in "abd"})
    assert [(str(row.where), row.kind) for row in source.bad] == [
        ("img/c.png", "no answer"),
        ("key/d.json", "missing image"),
    ]


def test_the_same_stem_in_two_splits_keeps_its_own_answer():
    source = folder(
        {"images/train/1.png": None, "images/val/1.png": None, "text/train/1.txt": "T", "text/val/1.txt": "V"}
    )
    assert (labelled(source), labelled(source.validation)) == ({"1.png": "T"}, {"1.png": "V"})


@pytest.mark.parametrize(
    "header", ["id,label", "Id,breed", "image_id,label", "path,label", "scan,label", "image,label"]
)
@pytest.mark.parametrize("as_file", [False, True])
def test_a_table_of_ids_finds_its_pictures(header, as_file):
    files = dict.fromkeys(["train/x1.png", "train/x2.png", "test/x1.png"])
    data = tree(files | {"labels.csv": f"{header}\nx1,cat\nx2,dog", "sample_submission.csv": f"{header}\nx1,cat"})
    source = read(data / "labels.csv" if as_file else data, ReadOptions(prompt="Q"))
    assert labelled(source) == {"x1.png": "cat", "x2.png": "dog"}
    assert source.rows[0].images[0].name.endswith("train/x1.png")


def test_coco_numbers_name_pictures():
    rows = [{"image_id": 9, "question_id": 25, "question": "Q", "answer": "A"}]
    files = {"images/COCO_train2014_000000000009.jpg": None, "images/COCO_train2014_000000000025.jpg": None}
    assert labelled(folder(files | {"rows.json": rows})) == {"COCO_train2014_000000000009.jpg": "A"}


def test_a_name_that_fits_two_pictures_is_not_guessed():
    source = folder({"a/x.png": None, "b/x.png": None, "b/y.png": None, "rows.csv": "id,label\nx,cat\ny,dog"})
    assert [row.kind for row in source.bad] == ["ambiguous image"]


def test_tables_in_an_annotations_folder_give_the_splits():
    files = {f"annotations/{split}.csv": f"file_name,label\n1.png,{split}" for split in ("train", "val")}
    source = folder(files | {"train/1.png": None, "val/1.png": None})
    assert [row.images[0].name.split("/")[-2] for row in (*source.rows, *source.validation.rows)] == ["train", "val"]


def test_files_that_are_not_read_are_named_unless_they_are_bookkeeping():
    files = {"train.csv": "image,label\n1.png,cat", "1.png": None, "2.png": None, "more.jsonl": "{}", "LICENSE": "x"}
    assert named(folder(files)) == ["2.png", "more.jsonl"]
    assert not warnings(folder(files, ignore=["*.jsonl", "2.png"]))
