"""A model's guess is never truth, no edit is lost, and what was written reads back as it was meant."""

import csv
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.editing import assert_refused
from support.ours import train, tuned
from support.predicting import ASK, lines, pictures, scripted, table
from support.rows import picture, row

from mlx_vlmtrain import Trainer, load
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.predicting.output import ResultsFile

# Each answer, and what a spreadsheet makes of its cell with nobody's help.
RESPELLED = {
    **{"red": "red", "007": "7", "1.50": "1.5", "true": "TRUE", "2024-03-15": "3/15/24", "9:30 PM": "21:30"},
    **{"-RM 5.00": "-RM 5.00", "+1 555 0100": "'+1 555 0100", "=1+1": "'=1+1", "4006381333931": "4.00638E+12"},
    **{"two\nlines": "two\r\nlines", "Łódź": "Łódź", "'quoted'": "'quoted'"},
}
quick = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny("qwen2_vl"))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("mlx_vlmtrain.system.files.SAVING_SECONDS", 0)


def save(file, rows, delimiter=",", encoding="utf-8-sig"):
    """Writes the rows as a spreadsheet does: to a new file, with quotes only where they are needed."""
    with open(f"{file}.new", "w", encoding=encoding, newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    os.replace(f"{file}.new", file)


def read_back(file):
    source = read(file)
    assert not source.bad and not source.unused_inputs.warnings()
    return [(row.turns[-1].text, not row.is_unchecked) for row in source.rows]


@quick
@given(
    st.lists(
        st.tuples(st.sampled_from(list(RESPELLED)), st.sampled_from(["", "edit", "tick"])), min_size=1, max_size=4
    ),
    st.sampled_from([(",", "utf-8-sig"), (";", "utf-8"), ("\t", "utf-16")]),
    st.booleans(),
)
def test_a_row_is_checked_only_if_a_person_edited_or_ticked_it(model, monkeypatch, rows, dialect, is_sorted):
    file = Path(tempfile.mkdtemp(dir="."), "answers.csv")
    scripted(monkeypatch, [answer for answer, _ in rows])
    model.predict(pictures(len(rows)), file, **ASK)
    saved, order = table(file), -1 if is_sorted else 1
    for line, (answer, action) in zip(saved, rows):
        line |= {"answer": "mine" if action == "edit" else RESPELLED[answer], "checked": "x" * (action == "tick")}
        line["truncated"] = "FALSE"
    save("copy.csv", saved[::order], *dialect)  # with no journal beside it
    assert read_back("copy.csv")[::order] == [("mine" if act == "edit" else text, bool(act)) for text, act in rows]


def test_a_corrected_field_is_trained_in_the_answers_own_form(model, monkeypatch):
    answer = '{"shop": {"name": "Aldi"}, "total": 1.50, "phone": "+1 555", "paid": true}'
    scripted(monkeypatch, [answer] * 4)
    model.predict(pictures(4), "answers.csv", **ASK)
    rows = [line | {"total": "1.5", "paid": "TRUE"} for line in table("answers.csv")]
    rows[0]["total"], rows[1]["shop.name"], rows[2]["paid"] = "2,75", "007", "FALSE"
    save("answers.csv", rows, ";")
    expected = [answer.replace("1.50", "2.75"), answer.replace("Aldi", "007"), answer.replace("true", "false")]
    assert read_back("answers.csv") == [*((text, True) for text in expected), (answer, False)]
    rows[0]["answer"] = answer.replace("1.50", "9")
    save("answers.csv", rows)
    assert "'total' is '2,75', but `answer` has '9'" in read("answers.csv").bad[0].cause


def test_a_workbook_and_a_jsonl_file_read_back_too(model, monkeypatch):
    import openpyxl

    scripted(monkeypatch, ["007", "red"] * 2)
    model.predict(pictures(2), "answers.csv", **ASK), model.predict(pictures(2), "answers.jsonl", **ASK)
    (first, second), book = table("answers.csv"), openpyxl.Workbook()
    for cells in (list(first), [*(first | {"answer": 7}).values()], [*(second | {"checked": True}).values()]):
        book.active.append(cells)
    book.save("answers.xlsx")
    assert read_back("answers.xlsx") == [("007", False), ("red", True)]
    first, second = lines("answers.jsonl")
    assert read_back([first, second | {"answer": "blue"}]) == [("007", False), ("blue", True)]


def test_an_answer_that_was_cut_is_never_trained_unless_it_was_edited(model):
    assert all(result["truncated"] for result in model.predict(pictures(3), "answers.csv", **ASK))
    rows = [line | {"checked": "yes"} for line in table("answers.csv")]
    rows[1]["answer"] = "red"
    save("answers.csv", rows)
    source = read("answers.csv")
    assert [row.turns[-1].text for row in source.rows] == ["red"]
    assert "2 rows whose answer stopped at the limit" in source.unused_inputs.warnings()[0]


def test_a_conversation_and_its_system_message_read_back(model, monkeypatch):
    first, second = pictures(2)
    asked = row([picture(9, 9), "One?"], "a", ["And", picture(9, 9), "?"], "b", system="Be brief.")
    scripted(monkeypatch, "b")
    model.predict([asked | {"images": [first, second]}], "answers.csv")
    (found,), (expected,) = read("answers.csv").rows, read([asked | {"images": [first, second]}]).rows
    assert [(turn.role, turn.parts) for turn in found.turns] == [(turn.role, turn.parts) for turn in expected.turns]
    assert [turn.is_target for turn in found.turns] == [False] * 4 + [True]


@quick
@given(st.integers(1, 6), st.integers(0, 3), st.sampled_from(",;"), st.booleans())
def test_a_save_while_predict_runs_loses_no_row_and_no_edit(model, monkeypatch, opened, later, delimiter, is_killed):
    file, add, seen = Path(tempfile.mkdtemp(dir="."), "answers.csv"), ResultsFile.add, []

    def adding(self, key, result):
        add(self, key, result)
        seen.append(table(file) if len(seen) < opened else None)
        if len(seen) == min(opened + later, 6):
            rows = [line | {"notes": "mine"} for line in seen[opened - 1]]
            save(file, [rows[0] | {"answer": "édité"}, *rows[1:]], delimiter)
            if is_killed:
                raise KeyboardInterrupt

    scripted(monkeypatch, "abcdef")
    with monkeypatch.context() as running:
        running.setattr(ResultsFile, "add", adding)
        try:
            model.predict(pictures(6), file, **ASK)
        except KeyboardInterrupt:
            assert is_killed
    model.predict(pictures(6), file, **ASK)
    source = read(file)
    assert [row.turns[-1].text for row in source.rows] == ["édité", *"bcdef"]
    assert [row.fields["notes"] for row in source.rows] == ["mine"] * opened + [""] * (6 - opened)


def test_a_sheet_that_is_saved_after_the_run_gets_its_last_rows_back_and_keeps_its_deletions(model, monkeypatch):
    scripted(monkeypatch, "abcde")
    model.predict(pictures(5), "answers.csv", **ASK)
    first, _, third, *_ = table("answers.csv")
    save("answers.csv", [first, third | {"answer": "mine"}])
    model.predict(pictures(5), "answers.csv", **ASK)
    assert [line["answer"] for line in table("answers.csv")] == ["a", "mine", "d", "e"]


def test_an_edited_file_in_the_folder_of_pictures_continues(model, monkeypatch):
    pictures(3), scripted(monkeypatch, "abc")
    model.predict("pictures", "pictures/answers.csv", **ASK)
    save("pictures/answers.csv", [table("pictures/answers.csv")[0] | {"answer": "mine"}])
    model.predict("pictures", "pictures/answers.csv", **ASK)
    assert read_back("pictures/answers.csv") == [("mine", True), ("b", False), ("c", False)]


def test_a_file_that_has_lost_our_columns_is_known_by_its_journal_or_says_what_it_lacks(model, monkeypatch):
    scripted(monkeypatch, ['{"total": 1}'] * 2)
    model.predict(pictures(2), "answers.csv", **ASK)
    first, second = table("answers.csv")
    rows = [first | {"total": "2"}, second | {"checked": "Incorrect."}]
    save("answers.csv", [{name: line[name] for name in ("images", "question", "answer", "total")} for line in rows])
    assert read_back("answers.csv") == [('{"total": 2}', True), ('{"total": 1}', False)]
    save("copy.csv", [{name: cell for name, cell in rows[1].items() if name != "original"}])
    source = read("copy.csv")
    assert source.rows[0].is_unchecked and "`original` is missing" in source.unused_inputs.warnings()[0]
    assert not read([{"images": first["images"], "question": "Q", "answer": "A", "confidence": 3}]).rows[0].is_unchecked


def test_the_pictures_that_a_folders_table_leaves_out_are_answered_too(model):
    paths = pictures(5)
    Path("pictures/labels.csv").write_text("image,question,answer\n0003.png,Which?,red\n0001.png,Which?,blue\n")
    results = model.predict("pictures", max_tokens=1)
    assert [result["images"][0] for result in results] == [paths[index] for index in (3, 1, 0, 2, 4)]
    assert {result["question"] for result in results} == {"Which?"}


def test_an_edited_audit_is_kept_and_trains_what_is_given(tiny):
    model = tuned(tiny("qwen2_vl"))
    found = model.audit([{"image": path, "question": "Q", "answer": "-red"} for path in pictures(2)], max_tokens=1)
    found.save("audit"), found.save("audit")
    first, second = table("audit/suspects.csv")
    save("audit/suspects.csv", [first | {"given": "blue"}, second])
    assert_refused(lambda: found.save("audit"), "they would be lost")
    Path("audit/.suspects.csv.journal").unlink()
    assert_refused(lambda: found.save("audit"), "they would be lost")
    assert read_back("audit/suspects.csv") == [("blue", True), ("-red", True)]


@quick
@given(st.sets(st.integers(0, 23), min_size=1, max_size=23), st.sampled_from(["skip", "train"]), st.integers(0, 9))
def test_unchecked_rows_stop_a_run_and_never_validate(model, tiny, monkeypatch, checked, choice, seed):
    if not Path("answers.jsonl").exists():
        scripted(monkeypatch, ["guess"] * 24)
        model.predict(pictures(24), "answers.jsonl", **ASK)
    rows = [line | {"checked": number in checked} for number, line in enumerate(lines("answers.jsonl"))]
    assert_refused(lambda: Trainer(tiny("qwen2_vl"), rows), f"{24 - len(checked)} row", "nobody has checked")
    splits = Trainer(tiny("qwen2_vl"), rows, {"unchecked": choice, "seed": seed})._run.splits
    trained, held = (
        {example.conversation.where.row - 1 for example in part} for part in (splits.train, splits.validation)
    )
    assert held <= checked and trained | held == (checked if choice == "skip" else set(range(24)))


def test_guesses_are_not_scored_and_a_score_on_picked_rows_says_so(model, tiny, monkeypatch):
    with monkeypatch.context() as predicting:
        scripted(predicting, ["guess"] * 4)
        results = model.predict(pictures(4), **ASK)
    trained = train(tiny("qwen2_vl"), [row([picture(56, 56, 99), "Colour?"], "red")], iters=1).model
    assert_refused(lambda: trained.evaluate(results), "nobody has checked")
    Path("some.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in [results[0] | {"answer": "red"}, *results[1:]])
    )
    scores = trained.evaluate("some.jsonl", max_tokens=1)
    assert [row.references for row in scores.predictions] == [("red",)]
    assert "fresh pictures" in str(scores) and "Left out 3 unchecked" in str(scores)
