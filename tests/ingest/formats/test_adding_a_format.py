"""A new format or layout needs nothing but its line in a table."""

import pytest
from support.reader_samples import boxes, labelled, outline, tree, warnings

from mlx_vlmtrain.data.conversation import Place
from mlx_vlmtrain.ingest import ReadOptions, formats, layouts, objects, read
from mlx_vlmtrain.ingest.formats.data_file import FileFormat, RowFormat, SidecarFormat, SidecarReader
from mlx_vlmtrain.ingest.layouts.layout import Layout
from mlx_vlmtrain.ingest.layouts.parts import Draft

ASKED = ReadOptions(prompt="Q")
PICTURES = {"a.png": None, "b.png": None}


@pytest.fixture
def add(monkeypatch):
    return lambda form: monkeypatch.setattr(formats, "FORMATS", (form, *formats.FORMATS))


def test_a_file_of_rows(add):
    def records(file):
        if file.start.startswith(b"#arrows"):
            cells = [(where, line.strip().split(" -> ")) for where, line in file.lines()][1:]
            return [(where, {"image": image, "answer": answer}) for where, (image, answer) in cells]

    add(FileFormat(records, (".arrows",)))
    folder = tree(PICTURES | {"train.arrows": "#arrows\na.png -> cat", "val.arrows": "#arrows\nb.png -> dog"})
    source = read(folder, ASKED)
    assert (labelled(source), labelled(source.validation)) == ({"a.png": "cat"}, {"b.png": "dog"})
    assert (source.rows[0].where, warnings(source)) == (Place("train.arrows", 2), "")
    assert labelled(read(folder / "val.arrows", ASKED)) == {"b.png": "dog"}


@pytest.mark.parametrize("place", ["", "marks/"])
def test_a_file_for_each_picture(add, place):
    def reader(sidecars):
        def rows(text):
            label, *corners = text.split()
            return [{"objects": objects.annotation([corners], [label], [], "xyxy", sidecars.reading)}]

        return SidecarReader("marked boxes", rows)

    add(SidecarFormat(".mark", reader))
    source = read(tree(PICTURES | {f"{place}a.mark": "cat 1 2 3 4", f"{place}b.mark": "dog 5 6 1 1"}))
    assert [boxes(row) for row in source.rows] == [[("cat", 1, 2, 3, 4)]]
    assert [(str(row.where), row.kind) for row in source.bad] == [(f"{place}b.mark", "invalid box")]
    assert "marked boxes" in source.description


def test_a_rewrite_of_any_table(add):
    def rewrite(records, table, reading):
        return ((where, dict(zip(("image", "answer"), row["both"].split("=")))) for where, row in records)

    add(RowFormat(lambda row, reading: "both" in row, rewrite))
    folder = tree({"t.csv": "id,both\n1,a.png=cat", "t.jsonl": {"both": "a.png=cat"}})
    for data in (folder / "t.csv", folder / "t.jsonl", [{"both": "a.png=cat"}]):
        assert labelled(read(data, ASKED)) == {"a.png": "cat"}


def test_a_layout(monkeypatch):
    class Riddle(Layout):
        name = "riddles"

        def __init__(self, columns, reading):
            columns.taken["riddle"] = columns.called("riddle")
            super().__init__(columns, reading)

        @staticmethod
        def fits(columns):
            return bool(columns.called("riddle"))

        def drafts(self, row, media):
            question, answer = row["riddle"].split(" / ")
            return [Draft("user", [question]), Draft("assistant", [answer])], []

    monkeypatch.setattr(layouts, "LAYOUTS", (Riddle, *layouts.LAYOUTS))
    source = read([{"image": "a.png", "riddle": "Q / A"}])
    assert outline(source.rows[0]) == [("user", "<a.png>", "Q"), ("assistant", "A")]
    assert "riddles" in source.description and not warnings(source)
