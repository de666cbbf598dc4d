"""The labels file: what `lora` reads of it, and what a spreadsheet, a second tab or a full disk can do to it."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from support.reviewing import LABELS, as_lora_reads, photos, save_sheet, sheet

from mlx_vlmtrain import InputError, ReviewServer
from mlx_vlmtrain.reviewing import label_table

FIELDS = {"type": "object", "properties": {"shop": {"type": "string"}, "total": {"type": "number"}}}


@pytest.fixture(autouse=True)
def quick_saves(monkeypatch):
    monkeypatch.setattr("mlx_vlmtrain.system.files.SAVING_SECONDS", 0)


def edit(rows, name, **cells):
    next(row for row in rows if row["images"].endswith(name)).update(cells)
    return rows


def test_each_label_is_in_the_file_at_once_and_every_fifth_is_for_scoring(serve):
    truth, page, given = photos(), serve(), {}
    before = {path: path.read_bytes() for path in Path("photos").iterdir()}
    for _ in range(10):
        (card,) = page.label_next(truth, 1)
        given[card["name"]] = truth[card["name"]]
        assert as_lora_reads() == given
    assert [row["split"] for row in sheet()] == (["train"] * 4 + ["validation"]) * 2
    assert before == {path: path.read_bytes() for path in Path("photos").iterdir()}


def test_the_folder_and_its_labels_can_move_together(serve):
    truth = photos(5, "here/photos")
    serve("here/photos").label_next(truth, 5)
    serve("here/photos").server.close()
    shutil.move("here", "there")
    assert serve("there/photos").labels() == as_lora_reads("there/photos-labels.csv") == truth


@pytest.mark.parametrize(
    "text", ["=1+1", "@a", "-", "'quoted", "007", "1/2", "TRUE", "N/A", 'a,"b";c', "<b>é", "<image>"]
)
def test_text_stays_text(serve, text):
    photos(2)
    name = f"{text.replace('/', ' ')}.png"
    os.rename("photos/00.png", f"photos/{name}")
    serve("photos", "photos/labels.csv", prompt=f"={text}".replace("<", "")).label(name, text)
    assert not any(cell.startswith(tuple("=+-@")) for row in sheet("photos/labels.csv") for cell in row.values())
    assert serve("photos", "photos/labels.csv").labels() == as_lora_reads("photos/labels.csv") == {name: text}


@pytest.mark.parametrize(
    "saving", [{}, {"delimiter": ";", "encoding": "utf-8-sig"}, {"delimiter": "\t", "encoding": "utf-16"}]
)
@pytest.mark.parametrize("is_running", [True, False])
def test_a_sheet_that_was_opened_earlier_loses_nothing_when_it_is_saved(serve, saving, is_running):
    photos()
    page = serve()
    for number in range(5):
        page.label(f"0{number}.png", "007")
    opened = sheet()
    page.label("01.png", "corrected")
    page.label("05.png", "later")
    if not is_running:
        page.server.close()
    opened = [row | {"answer": "7", "note": row["images"]} for row in opened if "03.png" not in row["images"]]
    added = {"images": "photos/06.png", "answer": "typed"}
    save_sheet([*reversed(edit(opened, "02.png", answer="crème")), added], **saving)
    page = page if is_running else serve()
    expected = {"00.png": "007", "01.png": "corrected", "02.png": "crème", "04.png": "007", "05.png": "later"}
    assert page.labels() == as_lora_reads() == expected | {"06.png": "typed"}
    assert LABELS.read_text().count("photos/01.png") == 2  # the user's column is kept


def test_a_sheet_that_is_saved_twice_does_not_undo_the_page(serve):
    photos()
    page = serve()
    page.label("00.png", "a")
    page.label("01.png", "undone")
    opened = edit(sheet(), "00.png", answer="b")
    save_sheet(opened)
    page("undo")
    page.label("00.png", "c")
    save_sheet(opened, lineterminator="\n")
    assert page.labels() == as_lora_reads() == {"00.png": "c"}


def test_where_both_change_a_row_the_later_save_wins_and_the_page_says_so(serve):
    photos()
    page = serve()
    page.label("00.png", "a")
    opened = sheet()
    page.label("00.png", "page")
    save_sheet(edit(opened, "00.png", answer="sheet"))
    assert page.labels() == {"00.png": "sheet"} and "'page'" in page.state["notices"][0]


def test_the_last_row_can_be_deleted_and_an_answer_cleared(serve):
    photos()
    page = serve()
    for number in range(3):
        page.label(f"0{number}.png", "a")
    save_sheet(edit(sheet(), "01.png", answer="")[:-1])
    assert page.labels() == as_lora_reads() == serve().labels() == {"00.png": "a"}


def test_edits_count_without_the_original_column(serve):
    photos()
    page = serve()
    page.label("00.png", "007")
    page.label("01.png", "a")
    rows = [{name: cell for name, cell in row.items() if name != "original"} for row in sheet()]
    save_sheet(edit(edit(rows, "00.png", answer="7"), "01.png", answer="b"))
    page.label("02.png", "c")
    assert page.labels() == as_lora_reads() == {"00.png": "007", "01.png": "b", "02.png": "c"}


@pytest.mark.parametrize("seed", range(3))
def test_any_interleaving_of_the_page_and_a_sheet_keeps_every_answer(serve, seed):
    names, rng, page, expected, opened = list(photos(8)), random.Random(seed), serve(), {}, None
    for step in range(30):
        name = rng.choice(names)
        if opened is None and expected and rng.random() < 0.4:
            opened = sheet()
        elif opened and rng.random() < 0.4:
            row = rng.choice(opened)
            row["answer"] = expected[Path(row["images"]).name] = f"sheet {step}"
            save_sheet(rng.sample(opened, len(opened)))
            page("next")
            opened = rng.choice([opened, None])
        else:
            page.label(name, f"page {step}")
            expected[name] = f"page {step}"
    assert page.labels() == as_lora_reads() == expected


def test_a_field_is_corrected_in_its_own_column(serve):
    photos()
    page = serve(json_schema=FIELDS)
    page.label("00.png", values={"shop": "Alder", "total": "1.50"})
    page.label("01.png", values={"shop": "Birch", "total": "2"})
    added = {"images": "photos/02.png", "question": "Read this into JSON.", "shop": "Cedar", "total": "3.10"}
    save_sheet([*edit(edit(sheet(), "00.png", total="1.5"), "01.png", total="2.25"), added])
    totals = {"00.png": ("Alder", "1.50"), "01.png": ("Birch", "2.25"), "02.png": ("Cedar", "3.10")}
    expected = {name: f'{{"shop": "{shop}", "total": {total}}}' for name, (shop, total) in totals.items()}
    assert as_lora_reads() == page.labels() == expected


def test_a_broken_file_is_left_alone_until_it_is_mended(serve):
    photos()
    page = serve()
    page.label("00.png", "a")
    whole = LABELS.read_text()
    LABELS.write_text(broken := whole + "photos/01.png,a,b,c,d,e,f\n")
    assert "photos-labels.csv:3" in page.reply("label", ids=[2], before="", answer="b")["error"]
    assert LABELS.read_text() == broken
    LABELS.write_text(whole)
    page.label("02.png", "b")
    assert as_lora_reads() == {"00.png": "a", "02.png": "b"}


def test_a_label_that_cannot_be_written_is_not_claimed(serve, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    photos()
    page = serve()
    page.label("00.png", "a")
    monkeypatch.setattr(label_table, "sync", full)
    assert "No space left" in page.reply("label", ids=[1], before="", answer="b")["error"]
    assert page.labels() == as_lora_reads() == {"00.png": "a"}


def test_a_save_during_a_write_is_not_overwritten(serve, monkeypatch):
    photos()
    page = serve()
    page.label("00.png", "a")
    saves = [edit(sheet(), "00.png", answer="sheet")]
    monkeypatch.setattr(label_table, "sync", lambda path: saves and save_sheet(saves.pop()))
    page.label("01.png", "b")
    assert as_lora_reads() == {"00.png": "sheet", "01.png": "b"}


def test_a_file_that_goes_is_written_again_unless_the_page_was_closed(serve):
    photos()
    page = serve()
    page.label("00.png", "a")
    LABELS.unlink()
    assert page.labels() == as_lora_reads() == {"00.png": "a"}
    page.server.close()
    LABELS.unlink()
    state = serve().state
    assert (state["labelled"], state["classes"], state["can_undo"]) == (0, [], False)


def test_a_second_tab_cannot_overwrite_unseen_and_a_second_command_is_refused(serve):
    photos()
    page = serve()
    page("label", ids=[0], before="", answer="first")
    assert "'first' by now" in page.reply("label", ids=[1, 0], before="", answer="second")["error"]
    assert as_lora_reads() == {"00.png": "first"}
    with pytest.raises(InputError, match="Another process is reviewing"):
        ReviewServer("photos")


@pytest.mark.parametrize("file", ["mine.csv", "photos/mine.csv"])
def test_a_file_of_the_users_keeps_its_rows_and_columns(serve, file):
    photos(4)
    Path(file).write_text(text := "file_name;label;note\n00.png;cat;seen\n01.png;;later\ngone.png;dog;\n")
    page = serve("photos", file)
    assert page.labels() == {"00.png": "cat"} and Path(file).read_text() == text
    page.label("01.png", "dog")
    assert as_lora_reads(file) == {"00.png": "cat", "01.png": "dog", "gone.png": "dog"}
    assert all(word in Path(file).read_text() for word in ('"file_name";', "seen", "later"))
    assert Path(f"{file}.bak").read_text() == text


def test_a_table_of_fields_is_both_the_data_and_the_labels(serve):
    photos(2)
    Path("mine.csv").write_text("image,shop,total,set\nphotos/00.png,Alder,1.50,test\nphotos/01.png,,,train\n")
    page = serve("mine.csv", "mine.csv", config={"columns": {"answer": "shop+total"}})
    page.label("photos/01.png", values={"shop": "Birch", "total": "2"})
    assert as_lora_reads("mine.csv") == {"01.png": '{"shop": "Birch", "total": "2"}'}
    assert (json.loads(sheet("mine.csv")[0]["answer"]), sheet("mine.csv")[0]["split"]) == (
        {"shop": "Alder", "total": "1.50"},
        "test",
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.xlsx", "", "not a .csv file"),
        ("answers.csv", "images,answer,confidence\nphotos/00.png,a,0.5\n", "a model's guesses"),
        ("other.csv", "town,people\nUlm,5\n", "no one column for the image"),
        ("asked.csv", "image,question,answer\nphotos/00.png,Other?,a\n", "answer 'Other"),
    ],
)
def test_other_files_are_refused_and_left_as_they_are(serve, name, text, message):
    photos(2)
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        serve("photos", name, prompt="Colour?")
    assert Path(name).read_text() == text


def test_a_save_in_a_code_page_loses_no_name_question_or_answer(serve):
    photos(2)
    os.rename("photos/00.png", "photos/猫.png")
    os.rename("photos/01.png", "photos/犬.png")
    page, expected = serve(prompt="何?"), {"猫.png": "кот", "犬.png": "dog"}
    for name, answer in expected.items():
        page.label(name, answer)
    LABELS.write_bytes(LABELS.read_text("utf-8-sig").encode("cp1252", "replace"))
    assert as_lora_reads() == page.labels() == expected and serve().state["question"] == "何?"


def test_a_sheet_that_was_opened_earlier_does_not_bring_the_old_question_back(serve):
    photos()
    page = serve()
    page.label("00.png", "a")
    opened = sheet()
    page("set_task", question="New?", kind="classes")
    save_sheet(edit(opened, "00.png", answer="b"))
    assert page.labels() == {"00.png": "b"} and [row["question"] for row in sheet()] == ["New?"]


@pytest.mark.parametrize("name", ["checked", "where", "confidence", "split", "suspicion", "id", "label", "image"])
def test_a_field_or_a_column_of_the_users_may_have_any_name(serve, name):
    photos()
    page = serve(json_schema={"properties": {name: {"type": "string"}}})
    page.label("00.png", values={name: "x"})
    rows = [{name: "note", **row} for row in sheet()]
    save_sheet([*rows, {"images": "photos/01.png", "answer": json.dumps({name: "y"})}])
    expected = {"00.png": json.dumps({name: "x"}), "01.png": json.dumps({name: "y"})}
    assert as_lora_reads() == expected
    assert serve().labels() == expected and sheet()[0]["split"] in ("train", "validation")


def test_the_flags_for_a_file_of_the_users_can_be_given_again_once_it_is_ours(serve):
    photos(2)
    Path("mine.csv").write_text("image,shop,total,original\n00.png,Café,1,IMG_1.HEIC\n", "cp1252")
    config = {"encoding": "cp1252", "columns": {"answer": "shop+total"}}
    serve("photos", "mine.csv", config=config).label("01.png", values={"shop": "Crème", "total": ""})
    expected = {"00.png": '{"shop": "Café", "total": "1"}', "01.png": '{"shop": "Crème", "total": null}'}
    assert serve("photos", "mine.csv", config=config).labels() == as_lora_reads("mine.csv") == expected
    assert sheet("mine.csv")[0]["original (yours)"] == "IMG_1.HEIC"
