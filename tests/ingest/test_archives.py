"""Workbooks, compressed files and archives are read as the tables and folders that they hold."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from pathlib import Path

import openpyxl
import pytest
from support.reader_samples import PNG, answers, labelled, named, tree, warnings, write

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.system import limits

ASKED = ReadOptions(prompt="Q")
TABLE = b"image,label\na.png,cat\n"


def workbook(change=lambda sheet: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        change(sheet)
    book.save("book.xlsx")
    return "book.xlsx"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            item = tarfile.TarInfo(name)
            item.size = len(content)
            archive.addfile(item, io.BytesIO(content))
    return buffer.getvalue()


def test_a_cell_is_the_text_that_it_shows():
    cells = [
        (1.5, "0.00", "1.50"),
        (7, "000", "007"),
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-2.675, "#,##0.00 [$€-407]", "-2.68 €"),
        (-5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(5.00)"),
        (0.125, "0.0%", "12.5%"),
        (120000, "0.00E+00", "1.20E+05"),
        (123456789012345, "General", "123456789012345"),
        (21345678, "00000-0000", "02134-5678"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (datetime.timedelta(hours=26), "[h]:mm", "26:00"),
        (0.5, "# ?/?", "1/2"),
        (datetime.datetime(2024, 3, 1), "dd.mm.yyyy", "01.03.2024"),
        (datetime.datetime(2024, 3, 1, 9), "mm-dd-yy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1), "[$-407]d. mmmm yyyy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1), "d-mmm", "2024-03-01"),
        (True, "General", "TRUE"),
        ("007", "@", "007"),
    ]

    def formats(sheet):
        for number, (_, form, _) in enumerate(cells, 2):
            sheet.cell(number, 2).number_format = form

    file = workbook(formats, rows=[("image", "answer"), *(("a.png", value) for value, _, _ in cells)])
    assert answers(read(file, ASKED)) == [shown for _, _, shown in cells]


def test_merged_cells_titles_and_other_sheets():
    rows = [
        ("Our labels",),
        (),
        (None, "Image", "Question", "Answer"),
        (None, "a.png", "Q1", "A1"),
        (None, None, "Q2", "A2"),
    ]
    source = read(workbook(lambda sheet: sheet.merge_cells("B4:B5"), notes=[("Ask first",)], labels=rows))
    assert [(str(row.where), len(row.images)) for row in source.rows] == [(f"book.xlsx[labels]:{n}", 1) for n in (4, 5)]
    assert named(source) == ["notes"]


def test_sheets_are_splits_or_need_a_choice():
    first, second = ([("image", "label"), ("a.png", label)] for label in ("cat", "dog"))
    source = read(workbook(Train=first, Val=second), ASKED)
    assert (answers(source), answers(source.validation)) == (["cat"], ["dog"])
    with pytest.raises(InputError, match="subset"):
        read(workbook(old=first, new=second), ASKED)
    assert answers(read("book.xlsx", ReadOptions(prompt="Q", subset="new"))) == ["dog"]


def test_errors_and_formulas_with_no_value_are_bad_rows():
    source = read(
        workbook(rows=[("image", "label"), ("a.png", "#N/A"), ('=B3&".png"', "cat"), ("a.png", "dog")]), ASKED
    )
    assert [row.kind for row in source.bad] == ["broken cell"] * 2 and len(source.rows) == 1


def test_pictures_pasted_into_a_sheet_stop_the_reading():
    file = workbook(
        lambda sheet: sheet.add_image(openpyxl.drawing.image.Image(io.BytesIO(PNG)), "C2"),
        rows=[("question", "answer"), ("Q", "A")],
    )
    with pytest.raises(InputError, match="pasted"):
        read(file)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.csv.gz", gzip.compress),
        ("a.csv.bz2", bz2.compress),
        ("a.csv.xz", lzma.compress),
        ("a.csv.zip", lambda table: zipped({"a.csv": table})),
    ],
)
def test_a_compressed_table_keeps_its_pictures(name, pack):
    folder = tree({name: pack(TABLE), "a.png": None})
    for data in (folder, folder / name):
        (row,) = read(data, ASKED).rows
        assert (row.images[0].name, str(row.where)) == (str(Path.cwd() / "data/a.png"), f"{name}:2")


def test_a_zip_is_its_folder_and_follows_changes():
    options = ReadOptions(prompt="Q", unpack_dir=Path("cache"))
    for label in ("café", "tea"):
        files = {f"pets/{label}/1.png": PNG, "pets/dog/2.png": PNG, "__MACOSX/pets/dog/._2.png": b"x"}
        assert labelled(read(write(Path("pets.zip"), zipped(files)), options)) == {"1.png": label, "2.png": "dog"}
    assert len(list(Path("cache").rglob("1.png"))) == 1


def test_a_table_finds_its_pictures_in_a_zip():
    source = read(tree({"train.csv": "id,label\na,cat", "train.zip": zipped({"train/a.png": PNG})}), ASKED)
    assert source.rows[0].images[0].read() == PNG and not warnings(source)


@pytest.mark.parametrize("name", ["", "shard-{00..01}.tar"])
def test_webdataset_shards(name):
    def shard(key):
        return tarred(
            {f"{key}.jpg": PNG, f"{key}.txt": key.encode(), f"{key}.json": json.dumps({"status": "ok"}).encode()}
        )

    source = read(tree({"shard-00.tar": shard("a"), "shard-01.tar": shard("b")}) / name, ASKED)
    assert labelled(source) == {"a.jpg": "a", "b.jpg": "b"}
    assert str(source.rows[1].where) == "shard-01.tar/b.jpg"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zipped({"../a.csv": TABLE}), "outside"),
        ("a.zip", zipped({"a.csv": TABLE})[:-30], "cannot be unpacked"),
        ("a.zip", zipped({"a.csv": bytes(9 * limits.MB)}), "limit"),
        ("a.tgz", tarred({"a.csv": bytes(9 * limits.MB)}, "w:gz"), "limit"),
        ("a.csv.gz", gzip.compress(bytes(9 * limits.MB)), "limit"),
        ("a.csv.gz", gzip.compress(TABLE)[:-9], "cannot be unpacked"),
        ("a.xlsx", zipped({"xl/workbook.xml": bytes(2 * limits.MB)}), "limit"),
        ("a.xlsx", zipped({"xl/workbook.xml": "x"}), "damaged"),
    ],
    ids=range(8),
)
def test_faulty_containers_are_refused_and_leave_nothing(monkeypatch, name, content, message):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", limits.MB)
    monkeypatch.setattr(limits, "MAX_SHEET_BYTES", limits.MB)
    with pytest.raises(InputError, match=message):
        read(write(Path(name), content), ReadOptions(unpack_dir=Path("cache")))
    assert not any(map(Path.is_file, Path("cache").rglob("*")))


def test_an_archive_keeps_its_pictures_paths_until_its_content_changes():
    archive = tree({"set.zip": zipped({"t.csv": TABLE, "a.png": PNG})}) / "set.zip"
    first = read(archive, ASKED).rows[0].images[0]
    archive.chmod(0o400), archive.touch()
    assert read(archive, ASKED).rows[0].images[0] == first and first.read() == PNG
    archive.chmod(0o600), archive.write_bytes(zipped({"t.csv": TABLE.replace(b"cat", b"dog"), "a.png": PNG}))
    assert answers(read(archive, ASKED)) == ["dog"]
