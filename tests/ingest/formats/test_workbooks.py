"""A workbook is read as the tables that its sheets show."""

import datetime
import io

import openpyxl
import pytest
from support.reader_samples import PNG, answers, named

from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

ASKED = ReadOptions(prompt="Q")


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
