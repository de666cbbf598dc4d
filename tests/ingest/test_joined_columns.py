"""`--columns answer=shop+total`."""

from pathlib import Path

import openpyxl
import pytest
from support.reader_samples import answers
from support.rows import picture

from mlx_vlmtrain import InputError
from mlx_vlmtrain.ingest import ReadOptions, read

OPTIONS = ReadOptions(columns={"answer": "total+shop"}, prompt="Read.")
TABLE = [["image", "shop", "total"], ["a.png", " Café ", "1.50"], ["a.png", "", "007"], ["a.png", "", ""]]


@pytest.fixture(autouse=True)
def a_picture():
    picture(8, 8).save("a.png")


@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx"])
def test_cells_stay_text_in_the_order_given_and_a_blank_is_null(name):
    Path("rows.csv").write_text("\n".join(map(",".join, TABLE)))
    book = openpyxl.Workbook()
    for row in TABLE:
        book.active.append([cell or None for cell in row])
    book.save("rows.xlsx")
    source = read(name, OPTIONS)
    assert [row.turns[-1].text for row in source.rows] == [
        '{"total": "1.50", "shop": "Café"}',
        '{"total": "007", "shop": null}',
    ]
    assert [row.kind for row in source.bad] == ["no answer"] and not source.unused_inputs.warnings()


@pytest.mark.parametrize("asked", ['"image": "a.png"', '"messages": [{"role": "user", "content": "Read."}]'])
def test_json_keeps_its_types_and_its_spelling(asked):
    Path("rows.jsonl").write_text(f'{{{asked}, "shop": ["a", "b"], "total": 1.50}}\n{{{asked}, "total": 0}}\n')
    assert answers(read("rows.jsonl", OPTIONS)) == ['{"total": 1.50, "shop": ["a", "b"]}', '{"total": 0, "shop": null}']


def test_a_column_whose_name_has_a_plus_is_one_column():
    assert answers(read([{"image": "a.png", "total+shop": "x", "shop": "y", "total": "z"}], OPTIONS)) == ["x"]


def test_a_missing_column_is_named_and_rival_columns_suggest_joining_them():
    with pytest.raises(InputError, match="no column 'total'"):
        read([{"image": "a.png", "shop": "y"}], OPTIONS)
    with pytest.raises(InputError, match=r"shop\+description"):
        read([{"image": "a.png", "shop": "y", "description": "z"}], ReadOptions(prompt="Read."))
