"""What labelling tools export is read as it is."""

import csv
import io
import json

import pytest
from support.reader_samples import answers, boxes, labelled, tree, warnings

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

TWO = [("cup", 10, 20, 30, 60), ("no", 50, 50, 90, 100)]
YOLO_LINES = "0 0.2 0.4 0.2 0.4\r\n\r\n1 0.7 0.75 0.4 0.5\r\n"


def data(files, name="", **options):
    return read(tree(files) / name, ReadOptions(**options))


def yolo(images, labels):
    files = {images.format(split) + "/a.png": None for split in ("train", "val")}
    return files | {labels.format("train") + "/a.txt": YOLO_LINES, labels.format("val") + "/a.txt": ""}


DARKNET = {
    "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\nbackup = backup/",
    "obj.names": "cup\nno\n",
    "train.txt": "data/obj_train_data/a.png\n",
    "valid.txt": "data/obj_val_data/a.png\n",
}


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (
            yolo("images/{}", "labels/{}")
            | {"d.yaml": "train: images/train\nval: images/val\nnames:\n  0: cup\n  1: no"},
            "",
        ),
        (
            yolo("{}/images", "{}/labels") | {"d.yaml": "train: ../train/images\nval: ../val/images\nnames: [cup, no]"},
            "d.yaml",
        ),
        (
            yolo("images/{}", "labels/{}")
            | {"d.yml": "path: /content/x\ntrain: [images/train]\nval: images/val\ntest:\nnames: [cup, no]"},
            "",
        ),
        (yolo("images/{}", "labels/{}") | {"classes.txt": "cup\nno"}, ""),
        (yolo("{}", "{}") | {"train/classes.txt": "cup\nno", "val/classes.txt": "cup\nno\n"}, ""),
        (yolo("obj_{}_data", "obj_{}_data") | DARKNET, ""),
    ],
)
def test_yolo(files, name):
    source = data(files, name, box_format="cxcywh-normalized")
    assert [boxes(row) for row in (*source.rows, *source.validation.rows)] == [TWO, []]
    assert not source.bad and not warnings(source)


def test_yolo_polygons_backgrounds_and_faults():
    lines = {"a": "0 0.1 0.2 0.3 0.2 0.2 0.6", "b": "2 0.5 0.5 0.1 0.1", "c": "0 0.5 0.5", "e": "0 0.5 0.5 0.2 0.2"}
    files = {f"images/{n}.png": None for n in "abcde"} | {f"labels/{n}.txt": text for n, text in lines.items()}
    source = data(files | {"classes.txt": "cup\nno"})
    assert [boxes(row) for row in source.rows] == [TWO[:1], [], [("cup", 40, 40, 60, 60)]]
    assert [str(row.where) for row in source.bad] == ["labels/b.txt", "labels/c.txt"]
    assert "polygons" in warnings(source) and "1 picture" in warnings(source)


def test_yolo_needs_names_and_its_own_format():
    files = {"a.png": None, "a.txt": YOLO_LINES}
    with pytest.raises(InputError, match=r"classes\.txt"):
        data(files)
    assert [box[0] for box in boxes(data(files, ignore=["class-names"]).rows[0])] == ["0", "1"]
    with pytest.raises(InputError, match="always cxcywh-normalized"):
        data(files | {"classes.txt": "cup\nno"}, box_format="xywh")


def voc(found, extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    items = [
        f"<name>{name}</name>{extra}<bndbox>{''.join(f'<{t}>{v}</{t}>' for t, v in zip(tags, box))}</bndbox>"
        for name, *box in found
    ]
    body = "".join(f"<object>{item}</object>" for item in items)
    size = "<size><width>100</width><height>100</height></size>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotation>{size}{body}</annotation>'


def test_voc_with_its_lists_masks_and_parts():
    part = "<part><name>handle</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    files = {f"JPEGImages/{n}.jpg": None for n in "abc"} | {"SegmentationClass/a.png": None}
    files |= {"Annotations/a.xml": voc(TWO, part), "Annotations/b.xml": voc([]), "Annotations/c.xml": voc(TWO)}
    files |= {
        f"ImageSets/Main/{name}.txt": text for name, text in {"train": "a\n", "val": "b", "cup_val": "b -1"}.items()
    }
    source = data({f"VOCdevkit/VOC2012/{name}": content for name, content in files.items()})
    assert [boxes(row) for row in (*source.rows, *source.validation.rows)] == [TWO, []]
    assert source.rows[0].images[0].name.endswith("a.jpg") and source.rows[0].annotation.size == (100, 100)
    assert not source.bad and "'part'" in warnings(source) and "c.xml" in warnings(source)


def test_voc_beside_its_pictures_and_broken():
    source = data({"a.png": None, "a.xml": voc(TWO).encode("utf-16"), "b.png": None, "b.xml": voc(TWO)[:-5]})
    assert boxes(source.rows[0]) == TWO
    assert [(str(row.where), row.kind) for row in source.bad] == [("b.xml", "broken XML")]


def test_labelme():
    shapes = [("rectangle", [[30, 60], [10, 20]]), ("circle", [[50, 50], [53, 54]]), ("point", [[5, 6]])]
    shapes = [{"label": kind, "shape_type": kind, "points": points} for kind, points in shapes]
    (row,) = data({"a.png": None, "a.json": {"imagePath": "a.png", "shapes": shapes}}).rows
    assert boxes(row) == [("rectangle", 10, 20, 30, 60), ("circle", 45, 45, 55, 55), ("point", 5, 6, 5, 6)]


@pytest.mark.parametrize(
    ("header", "first", "second", "form"),
    [
        ("filename,class,xmin,ymin,xmax,ymax", "10,20,30,60", "50,50,90,100", None),
        ("ImageID,LabelName,XMin,YMin,XMax,YMax", ".1,.2,.3,.6", ".5,.5,.9,1", None),
        ("image,label,x1,y1,x2,y2", "100,200,300,600", "500,500,900,1000", "xyxy-1000"),
        ("image,label,x_center,y_center,width,height", '"0,2","0,4","0,2","0,4"', ".7,.75,.4,.5", None),
        ("image_name,label_name,bbox_x,bbox_y,bbox_width,bbox_height", "10,20,20,40", "50,50,40,50", "xywh"),
        ("image,label,bbox", '"[10, 20, 20, 40]"', '"[50, 50, 40, 50]"', "xywh"),
    ],
)
def test_a_box_a_line(header, first, second, form):
    text = f"{header}\na.png,cup,{first}\nb.png,cup,{first}\na.png,no,{second}\n"
    source = data({"boxes.csv": text}, "boxes.csv", box_format=form)
    assert [boxes(row) for row in source.rows] == [TWO, TWO[:1]] and not source.bad


def test_box_lines_that_are_empty_faulty_or_ambiguous():
    text = "image,label,xmin,ymin,xmax,ymax\na.png,,,,,\nb.png,cup,10,20,30,60\nb.png,cup,10,20,x,60"
    source = data({"a.csv": text}, "a.csv")
    assert [boxes(row) for row in source.rows] == [[]] and [str(row.where) for row in source.bad] == ["a.csv:4"]
    with pytest.raises(InputError, match="box_format"):
        data({"b.csv": "image,label,x,y,w,h\na.png,cup,10,20,20,40"}, "b.csv")
    assert answers(data({}, "b.csv", columns={"answer": "label"}, prompt="Q")) == ["cup"]


def test_points_in_columns():
    text = "image,instruction,x,y\na.png,Press OK.,10,20\na.png,Press Back.,30,40"
    source = data({"a.csv": text}, "a.csv")
    assert [(row.turns[0].text, boxes(row)[0][1:3]) for row in source.rows] == [
        ("Press OK.", (10, 20)),
        ("Press Back.", (30, 40)),
    ]


SIZE = {"original_width": 200, "original_height": 100}
RECTANGLES = [
    {"x": a, "y": b, "width": c - a, "height": d - b, "rotation": 0, "rectanglelabels": [n]} for n, a, b, c, d in TWO
]
UPLOAD = "/data/upload/3/0a1b2c3d-a%20b.png"


def task(*results, **annotation):
    found = [{"from_name": name, "type": kind, "value": value, **SIZE} for name, kind, value in results]
    return {"id": 1, "data": {"image": UPLOAD}, "annotations": [{"result": found, **annotation}], "predictions": []}


def flat(**cells):
    return {"image": UPLOAD, "id": 1, "annotator": 1, "annotation_id": 1, "lead_time": 2.5, **cells}


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows)
    return text.getvalue()


def export(content, **options):
    return data({"export": content, "images/a b.png": None}, "export", **options)


FLAT_BOXES = [flat(label=[item | SIZE for item in RECTANGLES]), flat()]


@pytest.mark.parametrize(
    "content", [[task(*(("label", "rectanglelabels", r) for r in RECTANGLES)), task()], FLAT_BOXES, as_csv(FLAT_BOXES)]
)
def test_label_studio_rectangles(content):
    source = export(content)
    assert [boxes(row) for row in source.rows] == [TWO, []]
    assert source.rows[0].images[0].name.endswith("images/a b.png") and not warnings(source)


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ([task(("kind", "choices", {"choices": ["cup", "red"]}))], "cup, red"),
        ([task(("words", "textarea", {"text": ["one", "two"]}))], "one\ntwo"),
        ([flat(choice="cup")], "cup"),
        ([flat(choice={"choices": ["cup", "red"]})], "cup, red"),
        (as_csv([flat(choice={"choices": ["cup", "red"]})]), "cup, red"),
        (as_csv([flat(caption={"text": ["one", "two"]})]), "one\ntwo"),
    ],
)
def test_label_studio_choices_and_text(content, answer):
    assert labelled(export(content, prompt="Q")) == {"a b.png": answer}


def test_label_studio_turned_rectangles_points_and_skipped_tasks():
    turned = {"x": 50, "y": 20, "width": 10, "height": 40, "rotation": 90, "rectanglelabels": ["cup"]}
    point = {"x": 5, "y": 6, "width": 0.3, "keypointlabels": ["tip"]}
    source = export([task(("a", "rectanglelabels", turned), ("b", "keypointlabels", point)), task(was_cancelled=True)])
    assert boxes(source.rows[0], 200, 100) == [("cup", 60, 20, 100, 40), ("tip", 10, 6, 10, 6)]
    assert [row.kind for row in source.bad] == ["no answer"]


def test_label_studio_regions_with_text_need_a_choice():
    places = [{key: item[key] for key in ("x", "y", "width", "height")} for item in RECTANGLES]
    results = [
        result
        for place, text in zip(places, ("NORTH", "GATE"))
        for result in (
            ("bbox", "rectangle", place),
            ("label", "labels", place | {"labels": ["Text"]}),
            ("transcription", "textarea", place | {"text": [text]}),
        )
    ]
    with pytest.raises(InputError, match=r"columns=.*transcription"):
        export([task(*results)])
    assert answers(export([task(*results)], columns={"answer": "transcription"}, prompt="Q")) == ["NORTH\nGATE"]
    for columns, labels in (({"boxes": "bbox"}, ["Text", "Text"]), ({"labels": "transcription"}, ["NORTH", "GATE"])):
        assert [box[0] for box in boxes(export([task(*results)], columns=columns).rows[0])] == labels


def test_coco_captions_are_each_trained_and_all_right():
    captions = [{"id": n, "image_id": 7, "caption": text} for n, text in enumerate(["A cup. ", "A mug."])]
    source = data(
        {"c.json": {"images": [{"id": 7, "file_name": "a.png"}], "annotations": captions}}, "c.json", prompt="Q"
    )
    assert [(row.turns[-1].text, row.other_answers) for row in source.rows] == [
        ("A cup.", ("A mug.",)),
        ("A mug.", ("A cup.",)),
    ]


def test_the_fence_around_a_pasted_table_is_no_picture():
    table = "```csv\nfilename,class,xmin,ymin,xmax,ymax\na.png,cup,1,2,3,4\n```\n"
    source = data({"boxes.csv": table, "a.png": None})
    assert ([boxes(row) for row in source.rows], source.bad) == ([[("cup", 1, 2, 3, 4)]], [])
