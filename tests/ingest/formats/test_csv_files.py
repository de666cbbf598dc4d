"""Every line of a table is used or named, and the fix that a message offers works."""

import csv
import io
import json
import re
import tempfile
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reader_samples import answers, labelled, tree, warnings

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

ASKED = ReadOptions(prompt="Q")
WORDS = st.sampled_from(["label", "text", "5", '5"', '"Exit', '"No" entry', 'a "b" c', "é"])
TEXTS = st.lists(WORDS, min_size=1, max_size=2).map(" ".join)


def table(text, name="t.txt", pictures=6):
    return tree({name: text} | {f"{number}.png": None for number in range(pictures)}, tempfile.mkdtemp(dir=".")) / name


def options_in(message):
    """Reads the fix out of a message, as a user would type it."""
    return ReadOptions(prompt="Q", columns=json.loads(re.search(r"columns=(\{.*?\})", message)[1]))


@settings(max_examples=150)
@given(st.lists(TEXTS, min_size=1, max_size=6), st.sampled_from(",\t;| "), st.booleans())
def test_no_line_vanishes_from_a_table_that_a_script_wrote(texts, delimiter, has_header):
    has_header = has_header and delimiter != " "
    lines = [f"image{delimiter}answer"] * has_header + [f"{n}.png{delimiter}{text}" for n, text in enumerate(texts)]
    source = read(table("\n".join(lines) + "\n"), ASKED)
    assert sorted(row.where.line for row in (*source.rows, *source.bad)) == list(range(1 + has_header, len(lines) + 1))
    if not any(text[0] == text[-1] == '"' for text in texts):  # which could be quoting
        assert answers(source) == texts


@settings(max_examples=100)
@given(
    st.lists(st.lists(WORDS | st.sampled_from(",;\t\n"), min_size=1, max_size=4).map("".join), min_size=1, max_size=5),
    st.sampled_from(",\t;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
    st.sampled_from([1, -1]),
)
def test_a_table_that_a_spreadsheet_saved_is_read_as_it_was(texts, delimiter, quoting, has_header, order):
    texts, file = [f"a{text}z" for text in texts], io.StringIO()
    rows = [("image", "answer")] * has_header + [(f"{n}.png", text) for n, text in enumerate(texts)]
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(row[::order] for row in rows)
    assert answers(read(table(file.getvalue(), "t.csv"), ASKED)) == texts


@pytest.mark.parametrize("text", ["0,cat\n1,dog\n", "cat;0.png\ndog;1.png\n", "Pets, May\n\n0.png\tcat\n1.png\tdog\n"])
def test_a_first_line_that_names_a_picture_is_a_row(text):
    assert labelled(read(table(text), ASKED)) == {"0.png": "cat", "1.png": "dog"}


@pytest.mark.parametrize("header", ["0,1", "Datei,Art", "Labels of scan.png\nfile,kind"])
def test_a_header_with_unusual_names_is_no_row(header):
    assert labelled(read(table(f"{header}\n0.png,cat\n1.png,dog\n"), ASKED)) == {"0.png": "cat", "1.png": "dog"}


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('image\tanswer\n0.png\t"Item\tPrice\nTea\t2.00"\n', "Item\tPrice\nTea\t2.00"),
        ('image,answer\n0.png,"Files:\nreport.pdf, 2 MB\nend"\n', "Files:\nreport.pdf, 2 MB\nend"),
        ("0.png;1,5\n1.png;2,5\n", "1,5"),
        ("image,text\n0.png,4111 1111 1111 1111\n", "4111 1111 1111 1111"),
    ],
)
def test_an_answer_that_looks_like_rows_or_boxes_is_an_answer(text, answer):
    assert answers(read(table(text), ASKED))[0] == answer


def test_lines_of_text_that_a_quote_may_have_swallowed_are_named():
    source = read(table('question\tanswer\nSign?\t"Exit\nSize?\t5"\n'))
    assert re.search(r"t\.txt:2: .*quoted.* line 3", warnings(source))


def test_a_workbook_may_lack_a_header_too():
    book, file = openpyxl.Workbook(), table("", "t.xlsx")
    for row in (("0.png", "label"), ("1.png", "text")):
        book.active.append(row)
    book.save(file)
    assert answers(read(file, ASKED)) == ["label", "text"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("image,shop,date,total,category\n0.png,Aldi,May,5,food\n", "food"),
        ("image,title,description\n0.png,Cup,A cup\n", "A cup"),
        ("image,shop,total,label\n0.png,Aldi,5,food\n", "food"),
        ("image,caption,class\n0.png,A cup,cups\n", "A cup"),
        ("0.png,Aldi,5\n", "5"),
    ],
)
def test_several_columns_that_could_be_the_answer_stop_the_reading(text, answer):
    file = table(text, "t.csv")
    with pytest.raises(InputError, match=r"could each be the answer|has no header") as refusal:
        read(file, ASKED)
    assert answers(read(file, options_in(str(refusal.value)))) == [answer]


def test_bookkeeping_casts_no_doubt_and_every_unused_column_is_named():
    assert answers(read(table("id,image,category,notes,source\n1,0.png,food,ok,me\n"), ASKED)) == ["food"]
    names = [f"field{number}" for number in range(9)]
    source = read(table(f"image,answer,,{','.join(names)}\n0.png,A,lost{',x' * 9}\n"), ASKED)
    assert all(name in warnings(source) for name in ("column_3", *names))


def test_a_folder_names_its_lists_of_labels_and_each_can_be_read():
    folder = tree({"crops/0.png": None, "crops/1.png": None, "gt.txt": "crops/0.png\tIN\ncrops/1.png\tOUT\n"})
    with pytest.raises(InputError, match=r"'gt\.txt'.*give it as data"):
        read(folder, ASKED)
    assert answers(read(folder / "gt.txt", ASKED)) == ["IN", "OUT"]


def test_memory_follows_the_sheet_that_is_used():
    def peak(rows):
        book = openpyxl.Workbook(write_only=True)
        labels, log = book.create_sheet("labels"), book.create_sheet("log")
        for row in (("image", "answer"), ("0.png", "cat")):
            labels.append(row)
        for number in range(rows):
            log.append([number] * 10)
        book.save("book.xlsx")
        tracemalloc.start()
        assert answers(read(Path("book.xlsx"), ASKED)) == ["cat"]
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(100) * 3 > peak(3000)
