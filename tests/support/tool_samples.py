"""Writes labels as each labelling tool does. Every picture is taken to be 200 by 100 pixels.

A writer of boxes takes {picture: [(label, left, top, right, bottom), ...]}, and one of tags {picture: [label, ...]}.
Each returns {file: content}.
"""

import csv
import io
import json
import zipfile
from itertools import chain
from xml.sax.saxutils import escape, quoteattr

WIDTH, HEIGHT = 200, 100


def table(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def beside(pictures, suffix, write):
    return {name.rpartition(".")[0] + suffix: write(name, own) for name, own in pictures.items()}


def names_in(pictures):
    return sorted({box[0] for own in pictures.values() for box in own})


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def centred(found):
    return [
        {"label": label, "coordinates": {"x": (a + c) / 2, "y": (b + d) / 2, "width": c - a, "height": d - b}}
        for label, a, b, c, d in found
    ]


def create_ml(pictures):
    return {"annotations.json": [{"imagefilename": name, "annotation": centred(own)} for name, own in pictures.items()]}


def roboflow_create_ml(pictures):
    rows = [{"image": name, "annotations": centred(own)} for name, own in pictures.items()]
    return {"_annotations.createml.json": rows}


def label_img(pictures):
    return beside(
        pictures, ".json", lambda name, own: [{"image": name, "verified": False, "annotations": centred(own)}]
    )


def rectlabel_csv(pictures):
    rows = [(f"/Users/someone/Desktop/set/{name}", repr(centred(own))) for name, own in pictures.items()]
    return {"annotations.csv": table([("path", "annotations"), *rows])}


def voc_file(found, shape):
    items = (f"<object><name>{escape(name)}</name>{shape(*box)}</object>" for name, *box in found)
    return f"<annotation>{''.join(items)}</annotation>"


def voc(pictures):
    def shape(a, b, c, d):
        return f"<bndbox><xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox>"

    return beside(pictures, ".xml", lambda _, own: voc_file(own, shape))


def rectlabel_polygons(pictures):
    def shape(*box):
        points = (f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(corners(*box), 1))
        return f"<polygon>{''.join(points)}</polygon>"

    return beside(pictures, ".xml", lambda _, own: voc_file(own, shape))


def labelme_xml(pictures):
    def shape(*box):
        return f"<polygon>{''.join(f'<pt><x>{x}</x><y>{y}</y></pt>' for x, y in corners(*box))}</polygon>"

    return beside(pictures, ".xml", lambda _, own: voc_file(own, shape))


def cvat_file(bodies, extra=""):
    images = (
        f'<image id="{n}" name={quoteattr(name)} width="{WIDTH}" height="{HEIGHT}"{extra}>{body}</image>'
        for n, (name, body) in enumerate(bodies.items())
    )
    start = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n<meta><job/></meta>\n'
    return start + "\n".join(images) + "\n</annotations>"


def cvat(pictures):
    def box(label, a, b, c, d):
        return f'<box label={quoteattr(label)} source="manual" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"></box>'

    return {"annotations.xml": cvat_file({name: "".join(box(*b) for b in own) for name, own in pictures.items()})}


def labelme_file(name, shapes=(), **more):
    sizes = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {"version": "5.4.1", "flags": {}, "shapes": list(shapes), "imagePath": name, **sizes, **more}


def labelme(pictures):
    def shape(label, a, b, c, d):
        return {"label": label, "points": [[c, d], [a, b]], "shape_type": "rectangle", "flags": {}}

    return beside(pictures, ".json", lambda name, own: labelme_file(name, (shape(*box) for box in own)))


def anylabeling(pictures):
    def shape(label, *box):
        return {"label": label, "points": corners(*box), "shape_type": "rotation", "direction": 0, "description": ""}

    return beside(pictures, ".json", lambda name, own: labelme_file(name, (shape(*b) for b in own), description=""))


def ppocr(pictures):
    def line(name, own):
        found = [{"transcription": label, "points": corners(*box), "difficult": False} for label, *box in own]
        return f"scans/{name}\t{json.dumps(found, ensure_ascii=False)}\n"

    return {"Label.txt": "".join(line(*item) for item in pictures.items())}


def coco(pictures):
    names, found = names_in(pictures), [(n, box) for n, own in enumerate(pictures.values()) for box in own]
    boxes = [
        {"image_id": n, "category_id": names.index(label), "bbox": [a, b, c - a, d - b]}
        for n, (label, a, b, c, d) in found
    ]
    images = [{"id": n, "file_name": name} for n, name in enumerate(pictures)]
    categories = [{"id": n, "name": name} for n, name in enumerate(names)]
    return {"coco.json": {"images": images, "annotations": boxes, "categories": categories}}


def yolo(pictures):
    names = names_in(pictures)

    def line(label, a, b, c, d):
        numbers = ((a + c) / 2 / WIDTH, (b + d) / 2 / HEIGHT, (c - a) / WIDTH, (d - b) / HEIGHT)
        return f"{names.index(label)} {' '.join(f'{number:.6f}' for number in numbers)}\n"

    return beside(pictures, ".txt", lambda _, own: "".join(line(*b) for b in own)) | {"classes.txt": "\n".join(names)}


def tensorflow_csv(pictures):
    lines = [(name, WIDTH, HEIGHT, *box) for name, own in pictures.items() for box in own or [[""] * 5]]
    return {
        "_annotations.csv": table([["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"], *lines])
    }


def corners_csv(pictures):
    lines = [
        (name, box[0], *chain(*corners(*box[1:]))) if box else (name, *[""] * 9)
        for name, own in pictures.items()
        for box in own or [None]
    ]
    return {"quads.csv": table([["image", "label", *(f"{axis}{n}" for n in "1234" for axis in "xy")], *lines])}


def label_studio_file(pictures, results):
    return {
        "project.json": [
            {"data": {"image": f"/data/upload/1/0a1b2c3d-{name}"}, "annotations": [{"result": results(own)}]}
            for name, own in pictures.items()
        ]
    }


def label_studio(pictures):
    def result(label, a, b, c, d):
        value = {"x": a / 2, "y": b, "width": (c - a) / 2, "height": d - b, "rectanglelabels": [label]}
        return {"from_name": "label", "type": "rectanglelabels", "value": value}

    return label_studio_file(pictures, lambda own: [result(*box) for box in own])


BOX_WRITERS = (
    *(create_ml, roboflow_create_ml, label_img, rectlabel_csv, voc, rectlabel_polygons, labelme_xml, cvat, labelme),
    *(anylabeling, ppocr, coco, yolo, tensorflow_csv, corners_csv, label_studio),
)


def labelme_flags(pictures):
    names = dict.fromkeys(sorted({label for own in pictures.values() for label in own}), False)
    return beside(pictures, ".json", lambda name, own: labelme_file(name, flags=names | dict.fromkeys(own, True)))


def anylabeling_description(pictures):
    return beside(pictures, ".json", lambda name, own: labelme_file(name, description=", ".join(own)))


def cvat_tags(pictures):
    bodies = {name: "".join(f"<tag label={quoteattr(label)}/>" for label in own) for name, own in pictures.items()}
    return {"annotations.xml": cvat_file(bodies)}


def create_ml_tags(pictures):
    return {"annotations.json": [{"image": name, "annotations": own} for name, own in pictures.items()]}


def label_studio_choices(pictures):
    return label_studio_file(pictures, lambda own: [{"from_name": "c", "type": "choices", "value": {"choices": own}}])


def by_picture(pictures):
    return {"labels.json": {name: {"label": own} for name, own in pictures.items()}}


def xmp(pictures):
    def write(_, own):
        keywords = "".join(f"<rdf:li>{escape(label)}</rdf:li>" for label in own)
        return (
            '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
            '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/">'
            f"<dc:subject><rdf:Seq>{keywords}</rdf:Seq></dc:subject></rdf:Description></rdf:RDF></x:xmpmeta>"
        )

    return beside(pictures, ".xmp", write)


TAG_WRITERS = (labelme_flags, anylabeling_description, cvat_tags, create_ml_tags, label_studio_choices, by_picture)


def _zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


def _each(pattern, content):
    return {pattern.format(stem): content for stem in "ab"}


def _lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


_RECT = {"name": "rect", "x": 10, "y": 20, "width": 20, "height": 40}
_VIA = {
    f"{stem}.png77": {
        "filename": f"{stem}.png",
        "size": 77,
        "regions": [{"shape_attributes": _RECT, "region_attributes": {"kind": "cup"}}],
        "file_attributes": {},
    }
    for stem in "ab"
}
_VIA_COLUMNS = "filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes"
_VOTT = {
    "asset": {"id": "1f", "name": "a.png", "path": "file:/a.png"},
    "regions": [{"tags": ["cup"], "boundingBox": {"left": 10, "top": 20, "width": 20, "height": 40}}],
}
_SUPERVISELY = {
    "description": "",
    "tags": [],
    "size": {"height": HEIGHT, "width": WIDTH},
    "objects": [{"classTitle": "cup", "geometryType": "rectangle", "points": {"exterior": [[10, 20], [30, 60]]}}],
}
_DARWIN = {
    "version": "2.0",
    "schema_ref": "https://darwin-public.s3.eu-west-1.amazonaws.com/darwin_json/2.0/schema.json",
    "item": {"name": "a.png", "slots": [{"slot_name": "0"}]},
    "annotations": [{"name": "cup", "tag": {}, "slot_names": ["0"]}],
}
_DATUMARO = {
    "info": {},
    "categories": {"label": {"labels": [{"name": "cup", "parent": ""}]}},
    "items": [{"id": "a", "annotations": [{"type": "label", "label_id": 0}], "image": {"path": "a.png"}}],
}
_PRODIGY = {"spans": [{"label": "cup", "points": corners(10, 20, 30, 60)}], "_input_hash": 1, "_task_hash": 2}

# The word by which a refusal names the format, and the files beside a.png and b.png. The first holds labels.
UNREAD = [
    ("VIA", {"via_export_json.json": _VIA}),
    ("VIA", {"via_project.json": {"_via_settings": {"ui": {}}, "_via_img_metadata": _VIA}}),
    ("VIA", {"via.csv": table([_VIA_COLUMNS.split(","), ["a.png", 77, "{}", 1, 0, json.dumps(_RECT), '{"k":"cup"}']])}),
    ("VoTT", {"1f-asset.json": _VOTT, "2e-asset.json": _VOTT}),
    ("VoTT", {"cups-export.json": {"name": "cups", "assets": {"1f": _VOTT}}}),
    ("Supervisely", _each("ann/{}.png.json", _SUPERVISELY)),
    ("Supervisely", {"meta.json": {"classes": [{"title": "cup", "shape": "rectangle"}], "tags": []}}),
    ("Labelbox", {"export.ndjson": _lines(*({"data_row": {"external_id": f"{n}.png"}, "projects": {}} for n in "ab"))}),
    ("Darwin", _each("{}.json", _DARWIN)),
    ("Datumaro", {"annotations/default.json": _DATUMARO}),
    ("FiftyOne", {"labels.json": {"classes": ["cup", "mug"], "labels": {"a": 0, "b": 1}}}),
    ("FiftyOne", {"samples.json": {"samples": [{"filepath": "a.png", "ground_truth": {"_cls": "Classification"}}]}}),
    ("Prodigy", {"cups.jsonl": _lines(*({"image": f"{n}.png", **_PRODIGY, "answer": "accept"} for n in "ab"))}),
    (
        "Cloud Annotations",
        {
            "_annotations.json": {
                "version": "1.0",
                "type": "localization",
                "labels": ["cup"],
                "annotations": {"a.png": [{"x": 0.1, "y": 0.2, "x2": 0.3, "y2": 0.6, "label": "cup"}]},
            }
        },
    ),
    (
        "PaliGemma",
        {"rows.jsonl": _lines({"image": "a.png", "prefix": "detect cup", "suffix": "<loc0204><loc0051> cup"})},
    ),
    ("Florence", {"rows.jsonl": _lines({"image": "a.png", "prefix": "<OD>", "suffix": "cup<loc_50><loc_200>"})}),
    ("RetinaNet", {"_annotations.csv": "a.png,,,,,\nb.png,10,20,30,60,cup\n"}),
    ("makesense", {"labels.csv": "cup,10,20,20,40,a.png,200,100\ncup,10,20,20,40,b.png,200,100\n"}),
    ("Keras", {"_annotations.txt": "a.png 10,20,30,60,0 5,5,9,9,1\nb.png 10,20,30,60,0\n", "_classes.txt": "cup\nmug"}),
    ("DOTA", _each("labelTxt/{}.txt", "10.0 20.0 30.0 20.0 30.0 60.0 10.0 60.0 cup 0\n")),
    ("ICDAR", _each("{}.txt", "\ufeff10,20,30,20,30,60,10,60,EXIT, left\r\n")),
    ("ICDAR", _each("gt/gt_{}.txt", "10,20,30,20,30,60,10,60,EXIT\n")),
    ("KITTI", _each("label_2/{}.txt", "Car 0.00 0 -1.57 10.0 20.0 30.0 60.0 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n")),
    ("a box on each line", _each("{}.txt", "cup 10 20 30 60\nred mug 50.5 50 90 100\n")),
    ("a box on each line", _each("{}.txt", '10, 20, 30, 60, "EXIT"\n')),
    ("a box on each line", _each("{}.txt", "0 10 20 30 60\n")),
    ("CVAT", {"annotations.xml": '<annotations><version>1.1</version><track id="0" label="cup"/></annotations>'}),
    ("PPOCRLabel", {"Cache.cach": ppocr({"a.png": [("EXIT", 10, 20, 30, 60)]})["Label.txt"]}),
    ("PPOCRLabel", {"fileState.txt": "/Users/someone/scans/a.png\t1\n/Users/someone/scans/b.png\t1\n"}),
    ("Numbers", {"labels.numbers": _zipped("Index/Document.iwa", "preview.jpg")}),
    ("XMP", xmp({"a.png": ["cup"], "b.png": ["mug"]})),
    ("rich text", _each("{}.rtf", r"{\rtf1\ansi A cup.}")),
]
