"""Rows may name PDFs, and folders may hold PDFs or clips."""

import base64
from pathlib import Path

import pytest
from support.reader_samples import QA, chat, labelled, outline, tree, warnings, write

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.ingest.questions import read_questions

PDF = b"%PDF-1.7 and then enough of a document to fill a line"
CODED = base64.b64encode(PDF).decode()
ASK, ASKED = ReadOptions(prompt="Q"), {"question": "Q", "answer": "A"}


@pytest.mark.parametrize("column", ["image", "pdf", "document", "file", "invoice"])
@pytest.mark.parametrize("cell", ["docs/a.pdf#page=2", "a.pdf#page=2"])
def test_pages_in_a_cell(column, cell):
    source = read(tree({"docs/a.pdf": PDF, "docs/b.pdf": PDF, "train.jsonl": ASKED | {column: cell}}))
    assert outline(source.rows[0])[0] == ("user", "<a.pdf#page=2>", "Q")
    assert source.rows[0].images[0].read() == PDF
    assert "docs/b.pdf" in warnings(source)
    assert "image_root" in source.used_options


def test_a_bare_name_is_a_picture_before_it_is_a_document():
    rows = "image,question,answer\na,Q,A\nb,Q,B\n"
    source = read(tree({"x/a.pdf": PDF, "x/a.png": None, "x/b.pdf": PDF, "train.csv": rows}))
    assert labelled(source) == {"a.png": "A", "b.pdf": "B"}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{CODED}"}},
        {"type": "input_file", "filename": "a.pdf", "file_data": CODED},
        {"type": "input_file", "file_url": "a.pdf"},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": CODED}},
        {"type": "document", "source": {"type": "url", "url": "a.pdf"}},
        {"type": "image", "image": CODED},
    ],
)
def test_file_parts(part):
    write(Path("a.pdf"), PDF)
    source = read([chat([part, {"type": "text", "text": "Q"}], "A")])
    assert (source.rows[0].images[0].read(), warnings(source)) == (PDF, "")


def test_file_parts_that_cannot_be_shown():
    parts = [{"type": "file", "file": {"file_id": "f"}}, {"type": "document", "source": {"type": "text", "data": "x"}}]
    source = read([chat([part], "A") for part in (*parts, {"type": "document", "path": "a.pdf", "title": "T"})])
    assert [row.kind for row in source.bad] == ["unsupported content"] * 2
    assert "'title'" in warnings(source)
    with pytest.raises(InputError, match="is a PDF"):
        read(write(Path("a.pdf"), PDF))


@pytest.mark.parametrize(
    "cells",
    [{"source": "a.pdf"}, {"source_doc": "a.pdf"}, {"file": "gone.pdf"}, {"document": "Text."}, {"question": "a.pdf?"}],
)
def test_text_that_only_cites_a_document_stays_text(cells):
    source = read(tree({"a.pdf": PDF, "train.jsonl": ASKED | cells}))
    assert (source.bad, source.rows[0].images) == ([], [])


@pytest.mark.parametrize("kind", ["pdf", "avi"])
@pytest.mark.parametrize(
    "files",
    [
        {"cat/1.*": "x", "dog/2.*": "x", "README.pdf": "x"},
        {"train/cat/1.*": "x", "train/dog/2.*": "x", "test/cat/3.*": "x"},
        {"1.*": "x", "1.txt": "cat", "2.*": "x", "2.txt": "dog"},
        {"1.*": "x", "1.json": {"caption": "cat"}, "2.*": "x", "2.json": {"caption": "dog"}},
        {"train/1.*": "x", "train/2.*": "x", "train/metadata.csv": "file_name,text\n1.*,cat\n2.*,dog"},
    ],
)
def test_folders(kind, files):
    own = {name.replace("*", kind): text.replace("*", kind) if "csv" in name else text for name, text in files.items()}
    source = read(tree(own), ASK)
    assert (labelled(source), warnings(source)) == ({f"1.{kind}": "cat", f"2.{kind}": "dog"}, "")


@pytest.mark.parametrize(
    "files",
    [
        {"cat/1.jpg": None, "dog/2.jpg": None, "cat/1.MOV": "x", "paper.pdf": PDF, "bird/3.mp4": "x"},
        {"1.jpg": None, "1.txt": "cat", "2.jpg": None, "2.txt": "dog", "1.MOV": "x", "paper.pdf": PDF},
    ],
)
def test_strays_among_pictures_are_named_and_left_out(files):
    source = read(tree(files), ASK)
    assert labelled(source) == {"1.jpg": "cat", "2.jpg": "dog"}
    assert all(text in warnings(source) for text in ("1.MOV", "paper.pdf", "metadata.csv"))
    assert not warnings(read("data", ReadOptions(prompt="Q", ignore=["*.mov", "*.pdf", "bird"])))


def test_pictures_that_could_not_train_alone_do_not_hide_the_rest():
    source = read(tree({"cat/1.jpg": None, "cat/1.MOV": "x", "dog/2.mp4": "x", "owl/3.pdf": PDF}), ASK)
    assert labelled(source) == {"1.jpg": "cat", "2.mp4": "dog", "3.pdf": "owl"}
    with pytest.raises(InputError, match="no answers"):
        read(tree({"holiday/1.jpg": None, "notes/paper.pdf": PDF}, "unlabelled"), ASK)


def test_a_table_beside_a_document_of_its_name_is_still_a_table():
    assert labelled(read(tree({"set.json": [QA], "set.pdf": PDF}))) == {"a.png": "A"}


@pytest.mark.parametrize("data", ["data", "data/*"])
def test_predicting_takes_all_but_live_photos(data):
    tree({"a.HEIC": None, "a.MOV": "x", "b.jpg": None, "b.mp4": "x", "c.pdf": PDF})
    rows, _, notices = read_questions(data, ASK)
    assert [Path(row.images[0].name).name for row in rows] == ["a.HEIC", "b.jpg", "b.mp4", "c.pdf"]
    assert any("a.MOV" in notice and "Live Photos" in notice for notice in notices)


@pytest.mark.parametrize(("data", "name"), [("a.pdf#page=2",) * 2, ("*.pdf#page=2", "a.pdf#page=2"), ("a.mov",) * 2])
def test_predicting_one_file(data, name):
    write(Path("a.pdf"), PDF)
    ((row,), _, _) = read_questions(data, ASK)
    assert (str(row.where), outline(row)[0]) == (name, ("user", f"<{name}>", "Q"))
