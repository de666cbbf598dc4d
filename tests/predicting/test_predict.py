"""`predict`: what it reads, what it answers, and the file that it keeps."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.ours import train, write_rows
from support.predicting import ASK, lines, pictures, scripted, table
from support.rows import picture, row

from mlx_vlmtrain import InputError, load, predict
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.inference.generator import Generator
from mlx_vlmtrain.ingest import ReadOptions, read


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny("qwen2_vl"))


def test_every_way_to_name_the_same_pictures(model):
    paths = pictures(3, "data/unsorted")
    Path("data/unsorted/0000.txt").write_text("a caption")
    Path("bare.csv").write_text("id,photo\n" + "".join(f"{n},{path}\n" for n, path in enumerate(paths)))
    Path("some.csv").write_text(
        "image,question,answer\n" + "".join(f"{p},Colour?,{a}\n" for p, a in zip(paths, ["x", "", ""]))
    )
    chats = [{"messages": [{"role": "user", "content": "<image>Colour?"}], "images": [path]} for path in paths]
    expected = [([path], model.generate("Colour?", path, max_tokens=4)) for path in paths]
    for data in ("data", "data/**/*.png", paths, "bare.csv", "some.csv", chats):
        assert [(result["images"], result["answer"]) for result in model.predict(data, **ASK)] == expected, data
    assert len(model.predict(Path("data/unsorted").glob("*.png"), **ASK)[2]["images"]) == 1
    assert [result["id"] for result in model.predict("bare.csv", **ASK)] == ["0", "1", "2"]


def test_all_splits_are_answered_unless_one_is_named(model):
    pictures(2, "data/train/cat"), pictures(1, "data/test/cat")
    Path("rows.csv").write_text("question,split\nA?,train\nB?,test\n")
    assert [len(model.predict(data, **ASK)) for data in ("data", "rows.csv")] == [3, 2]
    assert [len(model.predict(data, config={"split": "test"}, **ASK)) for data in ("data", "rows.csv")] == [1, 1]


def test_the_adapter_gives_the_prompt_the_system_message_and_the_budget(tiny):
    paths = pictures(2)
    settings = {"prompt": "Which?", "system": "Be brief.", "max_image_tokens": 4, "iters": 1}
    train(tiny("qwen2_vl"), [{"image": path, "answer": "red"} for path in paths], **settings)
    assert (
        run_command(
            predict.command, shlex.split("--adapter-path run --data pictures --output-path a.jsonl --max-tokens 4")
        )
        == 0
    )
    plain = load(tiny("qwen2_vl"), "run", max_image_tokens=4)
    expected = [plain.generate("Which?", path, system="Be brief.", max_tokens=4) for path in paths]
    assert [line["answer"] for line in lines("a.jsonl")] == expected


def test_a_broken_picture_costs_one_row_and_is_tried_again(model, monkeypatch):
    paths = pictures(3)
    whole = Path(paths[1]).read_bytes()
    Path(paths[1]).write_bytes(whole[:100])
    asked = scripted(monkeypatch, "abc")
    model.predict("pictures", "pictures/out.csv", **ASK)
    assert [(line["answer"], "truncated or damaged" in line["error"]) for line in table("pictures/out.csv")] == [
        ("a", False),
        ("", True),
        ("b", False),
    ]
    Path(paths[1]).write_bytes(whole)
    model.predict("pictures", "pictures/out.csv", **ASK)
    assert [line["answer"] for line in table("pictures/out.csv")] == ["a", "c", "b"]
    assert asked == ["0000.png", "0002.png", "0001.png"]


def test_json_becomes_columns_and_no_cell_is_a_formula(model, monkeypatch):
    answers = [
        "=1+1",
        '{"total": 1.50, "change": -2, "shop": {"name": "@Café"}}',
        '```json\n{"answer": "+x", "=key": [1], "note": "a;=b\\nc"}\n```',
    ]
    pictures(3), scripted(monkeypatch, answers)
    model.predict("pictures", "out.csv", **ASK)
    first, second, third = table("out.csv")
    assert first["answer"] == "'=1+1" and first["total"] == ""
    assert (second["total"], second["change"], second["shop.name"]) == ("1.50", "-2", "'@Café")
    assert (third["answer.answer"], third["'=key"], third["note"]) == ("'+x", "[1]", "a;=b\nc")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [row.turns[-1].text for row in read("out.csv").rows] == answers


def test_no_file_is_replaced_that_holds_anything_else(model, tiny):
    pictures(2)
    Path("mine.csv").write_text("a,b")
    model.predict("pictures", "out.jsonl", **ASK)
    with pytest.raises(InputError, match="did not write"):
        model.predict("pictures", "mine.csv", **ASK)
    with pytest.raises(InputError, match=r"out\.jsonl.* data or prompt"):
        model.predict("pictures", "out.jsonl", prompt="Size?", max_tokens=4)
    with pytest.raises(InputError, match="another max_tokens"):
        model.predict("pictures", "out.jsonl", prompt="Colour?", max_tokens=5)
    with pytest.raises(InputError, match="another model"):
        load(tiny("qwen2_vl", seed=1)).predict("pictures", "out.jsonl", **ASK)
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace("Colour?", "corrected"))
    with pytest.raises(InputError, match="did not write"):
        model.predict("pictures", "out.jsonl", **ASK)
    with pytest.raises(InputError, match="also an input"):
        model.predict(write_rows([row("Q", "A")]), "rows.jsonl", overwrite=True)
    assert model.predict("pictures", "out.jsonl", overwrite=True, **ASK) == lines("out.jsonl")
    assert Path("mine.csv").read_text() == "a,b" and not Path(".mine.csv.journal").exists()


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_second_batch_does_not_replace_the_first(model, in_memory):
    images = [picture(56, 56, seed) for seed in range(3)] if in_memory else pictures(3)
    model.predict(images[:2], "out.jsonl", **ASK)
    with pytest.raises(InputError, match="answers for 1 row that"):
        model.predict(images[1:], "out.jsonl", **ASK)
    assert len(lines("out.jsonl")) == 2
    assert model.predict(images, "out.jsonl", **ASK) == lines("out.jsonl")
    Path("out.jsonl").unlink()
    for _ in range(2):
        assert len(model.predict(images[1:], "out.jsonl", **ASK)) == len(lines("out.jsonl")) == 2


@pytest.mark.parametrize("edit", [lambda text: text[:-2] + "x", lambda text: text[: text.index("\n") + 1]])
def test_an_edit_of_the_last_line_or_a_deleted_row_is_kept(model, edit):
    model.predict(pictures(2), "out.jsonl", **ASK)
    Path("out.jsonl").write_text(edit(Path("out.jsonl").read_text()))
    with pytest.raises(InputError, match="did not write"):
        model.predict(pictures(2), "out.jsonl", **ASK)


def test_answers_in_a_folder_are_data_once_they_are_corrected(model, monkeypatch):
    pictures(1, "data/cat"), pictures(2, "data/dog"), scripted(monkeypatch, ["guess"] * 3)
    model.predict("data", "data/out.csv", **ASK)
    assert [row.turns[-1].text for row in read("data", ReadOptions(prompt="Q")).rows] == ["cat", "dog", "dog"]
    Path("data/out.csv").write_text(Path("data/out.csv").read_text().replace("guess", "right"))
    assert [row.turns[-1].text for row in read("data").rows] == ["right"] * 3


def test_a_schema_in_another_order_is_another_schema(model):
    fields = {"a": {"enum": (1, 2)}, "b": {"type": "boolean"}}
    for _ in range(2):
        model.predict(pictures(1), "out.jsonl", json_schema={"type": "object", "properties": fields}, **ASK)
    with pytest.raises(InputError, match="another json_schema"):
        turned = {"type": "object", "properties": dict(reversed(fields.items()))}
        model.predict(pictures(1), "out.jsonl", json_schema=turned, **ASK)


def test_pictures_with_no_file_of_their_own_are_answered_too(model):
    pictures(3)
    Path("pictures/0000.json").write_text(json.dumps({"image": "0001.png", "question": "Size?", "answer": "big"}))
    Path("pictures/0002.json").write_text(json.dumps({"question": "Shape?", "answer": "wide"}))
    picture(56, 56).save("pictures/new.png")
    asked = [(Path(result["images"][0]).name, result["question"]) for result in model.predict("pictures", **ASK)]
    assert asked == [("0001.png", "Size?"), ("0002.png", "Shape?"), ("new.png", "Colour?"), ("0000.png", "Colour?")]


@pytest.mark.parametrize(("answer", "asked"), [("cheap", "Price?"), ("B", "Price?\nA. sunroof\nB. leather")])
def test_options_and_the_system_message_are_as_the_training_rows_had_them(tiny, monkeypatch, answer, asked):
    bare = {"image": pictures(1)[0], "question": "Price?", "options": "sunroof; leather"}
    train(tiny("qwen2_vl"), [bare | {"answer": answer, "system": "Be brief."}], iters=1)
    answers, questions = Generator.answers, []
    monkeypatch.setattr(Generator, "answers", lambda *given: questions.extend(given[2]) or answers(*given))
    load(adapter_path="run").predict([bare], max_tokens=1)
    assert [turn.text for turn in questions[0].turns] == ["Be brief.", asked]


def test_reasoning_is_never_given_as_the_answer(tiny):
    trainer = train(tiny("qwen3_5"), [row("Q", "<think>\nwhy\n</think>\n\nred")], iters=1)
    thought, direct = (trainer.model.predict([row("Q", "x")], max_tokens=2, thinking=t)[0] for t in (None, False))
    assert (thought["answer"], thought["truncated"]) == ("", True) and direct["answer"]
    assert trainer.model.generate("Q", thinking=True, json_schema={"type": "object"}, max_tokens=2) == ""


@pytest.mark.slow
def test_the_same_command_continues_after_a_kill(model, tiny, monkeypatch):
    pictures(60)
    words = [
        "--model",
        str(tiny("qwen2_vl")),
        *shlex.split("--data pictures --output-path out.jsonl --prompt Colour? --max-tokens 4"),
    ]
    with subprocess.Popen([sys.executable, "-m", "mlx_vlmtrain.predict", *words], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("out.jsonl").exists():
            time.sleep(0.002)
        process.kill()
    kept = Path("out.jsonl").read_bytes().count(b"\n")
    assert 0 < kept < 60
    with open("out.jsonl", "ab") as file:
        file.write(b'{"where": "00')
    expected, answers, asked = model.predict("pictures", **ASK), Generator.answers, []
    monkeypatch.setattr(Generator, "answers", lambda *given: asked.extend(given[2]) or answers(*given))
    assert run_command(predict.command, words) == 0
    assert [(line["where"], line["answer"]) for line in lines("out.jsonl")] == [
        (r["where"], r["answer"]) for r in expected
    ]
    assert len(asked) <= 60 - kept
