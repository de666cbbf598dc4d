"""The report of bad rows and the summary, as a user meets them."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.checking import altered, run, summary
from support.ours import metrics, write_rows
from support.rows import picture, row

from mlx_vlmtrain import TrainConfig, Trainer, check, lora
from mlx_vlmtrain.errors import InputError
from mlx_vlmtrain.ingest.source import Reading


@pytest.fixture
def model(tiny):
    """Has no weights, so any attempt to load them fails."""
    return altered(tiny("qwen2_vl"))


def asks(image, answer="red", question="Colour?"):
    return {"image": image, "question": question, "answer": answer}


def jsonl(rows, name="rows.jsonl"):
    Path(name).write_text("".join((item if isinstance(item, str) else json.dumps(item)) + "\n" for item in rows))
    return name


@pytest.fixture
def faulty():
    """A file whose first two rows are sound, and what is wrong with each of the other lines."""
    picture(200, 200).save("good.jpg")
    picture(60, 60).save("gif.jpg", "GIF")
    Path("empty.jpg").touch()
    Path("half.jpg").write_bytes(Path("good.jpg").read_bytes()[:3000])
    three_slots = row([None, None, None, "Q"], "A") | {"images": ["good.jpg"] * 4}
    faults = [
        (asks("absent.jpg"), "absent.jpg"),
        (asks("empty.jpg"), "empty"),
        (three_slots, "4 images for 3 placeholders"),
        (asks("good.jpg", ""), "answer"),
        ({"messages": [{"role": "narrator", "content": "Q"}, {"role": "assistant", "content": "A"}]}, "narrator"),
        ('{"image": "good.jpg", ', "JSON"),
        (asks("good.jpg", "red " * 5000), "--max-seq-length is 4096"),
        (asks("half.jpg"), "half.jpg"),
    ]
    jsonl([asks("good.jpg"), asks("gif.jpg"), *(item for item, _ in faults)])
    return {line: cause for line, (_, cause) in enumerate(faults, 3)}


def whole_list(report):
    return Path(re.search("The whole list is in (.*)", report)[1]).read_text().splitlines()


@pytest.mark.parametrize("command", [check.command, lora.command], ids=["check", "lora"])
def test_every_bad_row_is_in_one_report_before_weights_are_needed(model, faulty, capsys, command):
    assert run(model, "rows.jsonl", "--output-path", "run", command=command) == 2
    out, report = capsys.readouterr()
    assert not out
    assert "8 rows cannot be used" in report
    assert "--skip-bad-rows" in report
    for entry, (line, cause) in zip(whole_list(report), faulty.items(), strict=True):
        assert re.fullmatch(rf"rows\.jsonl:{line}: .*{cause}.*\. Fix: .+\.", entry)
        assert entry in report
    assert not Path("run").exists()


def test_the_report_is_capped_on_screen_and_whole_in_its_file(model, capsys):
    assert run(model, jsonl([asks(f"{number}.png") for number in range(30)])) == 2
    report = capsys.readouterr().err
    assert report.count("rows.jsonl:") == 5
    assert "and 25 more" in report
    assert [entry.split(":")[1] for entry in whole_list(report)] == [str(line) for line in range(1, 31)]


def test_a_row_with_two_faults_counts_once(model, capsys):
    assert run(model, jsonl([asks(["a.png", "b.png"])])) == 2
    report = capsys.readouterr().err
    assert "1 row cannot be used" in report
    assert len(whole_list(report)) == 2


def test_a_cache_that_cannot_be_written_does_not_hide_the_report(model, faulty, capsys):
    assert run(model, "rows.jsonl", "--cache-dir", "good.jpg/cache") == 2
    report = capsys.readouterr().err
    assert "8 rows cannot be used" in report
    assert "another --cache-dir" in report


def test_skipping_trains_on_the_rest_and_says_how_many(tiny, faulty, capsys):
    flags = ["--skip-bad-rows", "--epochs", 1, "--output-path", "run"]
    assert run(tiny("qwen2_vl"), "rows.jsonl", *flags, command=lora.command) == 0
    assert "Left out 8 bad rows" in capsys.readouterr().err
    assert [line["tokens"] for line in metrics("run")] == [4]


@pytest.mark.parametrize("emptied", ["train.jsonl", "val.jsonl"])
def test_skipping_stops_if_no_row_is_left(model, capsys, emptied):
    for name in ("train.jsonl", "val.jsonl"):
        jsonl([row("red " * (99 if name == emptied else 1), "A")], name)
    assert run(model, "train.jsonl", "--val-data", "val.jsonl", "--max-seq-length", 60, "--skip-bad-rows") == 2
    report = capsys.readouterr().err
    assert f"{emptied}:1: it needs" in report
    assert f"No row of {emptied} is left" in report


def test_validation_rows_are_told_from_training_rows_of_the_same_number(model):
    rows = [row("Q", "A"), row("Q", " ")]
    with pytest.raises(InputError, match=r"(?s)2 rows cannot be used.*  row 2: .*  validation row 2: "):
        Trainer(model, rows, val_data=rows)


def test_validation_rows_in_a_file_of_another_name_need_no_mark(model, capsys):
    held_out = jsonl([asks("absent.jpg")], "held.jsonl")
    assert run(model, jsonl([{"question": "Q", "answer": "A"}]), "--val-data", held_out) == 2
    assert "\n  held.jsonl:1: " in capsys.readouterr().err


def test_the_summary(model, capsys):
    rows = [row([picture(56, 84), "Colour?"], "red", "Sure?", "yes"), row([picture(560, 560), "Q"], "A"), row("Q", "A")]
    arguments = (model, write_rows(rows), "--max-image-tokens", 100, "--batch-size", 2)
    found = summary(capsys, *arguments)
    counts = ("rows", "validation_rows", "skipped_rows", "images", "images_over_budget", "updates")
    assert [found[key] for key in counts] == [3, 0, 0, 2, 1, 20]
    assert (found["image_tokens"]["min"], found["image_tokens"]["max"]) == (6, 100)
    assert found["length"]["max"] - found["length"]["min"] == 102
    assert found["target_share"] == pytest.approx(8 / sum(found["length"][key] for key in ("min", "median", "max")))
    assert [text for text, trained in found["sample"] if trained] == ["red<|im_end|>", "yes<|im_end|>"]
    assert not found["warnings"]

    assert run(*arguments) == 0
    text = capsys.readouterr().out
    for part in ("3 to train on", "1 resized", "p90", "are targets", "<|image_pad|>×6<", "[[red<|im_end|>]]"):
        assert part in text
    assert not Path("runs").exists()


def test_the_summary_counts_what_was_changed_to_fit(model, capsys):
    rows = [row([picture(560, 560), "Q"], "A"), row("Q", "A", "red " * 200, "A", "Q", "A"), row("red " * 200, "A")]
    arguments = (model, write_rows(rows), "--max-seq-length", 150, "--skip-bad-rows")
    found = summary(capsys, *arguments)
    assert (found["rows"], found["skipped_rows"], found["changes"]["dropped_exchanges"]) == (2, 1, 2)
    assert run(*arguments) == 0
    text = capsys.readouterr().out
    for part in ("1 left out as bad", "1 row with images shrunk", "1 row with exchanges dropped"):
        assert part in text


@pytest.mark.parametrize("family", ["idefics3", "idefics2", "llava", "qwen3_5"])
def test_the_sample_row_marks_its_answer(tiny, family):
    sample = Trainer(tiny(family), [row([picture(70, 40), "é?"], "😀 é")]).check().sample
    assert [re.sub("<.*>", "", text).strip() for text, trained in sample if trained] == ["😀 é"]
    assert "é?" in "".join(text for text, trained in sample if not trained)


def test_the_sample_row_is_short_and_cannot_drive_the_terminal(model):
    text = str(Trainer(model, [row("\x1b[2J\r" + "red " * 2000, "A")]).check())
    assert r"\x1b[2J\r" in text
    assert "\x1b" not in text
    assert len(text) < 2000


def test_duplicates_are_kept_and_validation_rows_that_are_trained_on_are_not(model, capsys):
    picture(60, 60).save("a.png")
    picture(60, 60, 1).save("b.png")
    shutil.copy("a.png", "copy.png")
    jsonl([asks("a.png"), asks("b.png"), asks("copy.png"), asks(None)])
    jsonl([asks("copy.png", question="Which?"), asks(None)], "val.jsonl")
    found = summary(capsys, model, "rows.jsonl", "--val-data", "val.jsonl")
    assert (found["rows"], found["validation_rows"], found["images"]) == (4, 0, 2)
    assert any(re.search(r"1 duplicate.*rows.jsonl:3.*rows.jsonl:1", text) for text in found["warnings"])
    assert any(re.search(r"2 of 2 validation.*val.jsonl:1", text) for text in found["warnings"])
    assert summary(capsys, model, "rows.jsonl", "--val-data", "val.jsonl", "--include-trained")["validation_rows"] == 2


def test_rows_are_held_out_by_the_content_of_their_images(model, capsys):
    data = write_rows([row([picture(40, 40, number % 10), f"Q{number}"], "A") for number in range(30)])
    for flags, held in [((), 3), (("--val-fraction", 0.3), 6), (("--val-fraction", 0), 0)]:
        found = summary(capsys, model, data, *flags)
        assert (found["rows"], found["validation_rows"], found["warnings"]) == (30 - held, held, [])


def test_a_validation_split_is_used_unless_a_fraction_is_given(model):
    data = {"train": [row(f"Q{number}", "A") for number in range(8)], "validation": [row("V", "A")]}
    found = [Trainer(model, data, TrainConfig(val_fraction=share)).check() for share in (None, 0, 0.5)]
    assert [(item.rows, item.validation_rows) for item in found] == [(8, 1), (8, 0), (6, 2)]


def test_validation_choices_that_cannot_be_met_are_refused(model):
    rows = [row([picture(40, 40), f"Q{number}"], "A") for number in range(4)]
    with pytest.raises(InputError, match="share their pictures"):
        Trainer(model, rows, TrainConfig(val_fraction=0.5))
    with pytest.raises(InputError, match="Give one of them"):
        Trainer(model, rows, TrainConfig(val_fraction=0.5), val_data=rows)


def test_an_endless_run_is_summarized(model, capsys):
    assert summary(capsys, model, jsonl([row("Q", "A")]), "--iters", 10**9)["updates"] == 10**9


def test_a_second_check_sees_what_has_changed_in_a_linked_folder_and_in_the_output_folder(model, capsys):
    for seed, name in enumerate(("elsewhere/0.png", "data/dog/0.png")):
        Path(name).parent.mkdir(parents=True)
        picture(40, 40, seed).save(name)
    Path("data/cat").symlink_to(Path("elsewhere").resolve())
    flags = ("--prompt", "Which?", "--output-path", "out")
    assert summary(capsys, model, "data", *flags)["rows"] == 2
    picture(40, 40, 2).save("elsewhere/1.png")
    assert summary(capsys, model, "data", *flags)["rows"] == 3
    Path("out").mkdir(), Path("out/metrics.jsonl").write_text("mine")
    assert run(model, "data", *flags) == 2


def test_a_run_that_has_begun_continues_on_data_that_would_stop_a_new_one(tiny, monkeypatch):
    model = tiny("qwen2_vl")
    picture(40, 40).save("a.png")
    Path("rows.csv").write_text("image,shop,category\na.png,Aldi,food\n")
    settings = {"prompt": "Which?", "iters": 2, "report_rows": 0}
    with monkeypatch.context() as earlier:
        earlier.setattr(Reading, "doubt", lambda *_: None)
        paused = Trainer(model, "rows.csv", settings | {"max_minutes": 1e-9}).train()
    assert Trainer(model, "rows.csv", settings).train().output_path == paused.output_path
    Path("rows.csv").write_text("image,shop,category\na.png,Aldi,drink\n")
    with pytest.raises(InputError, match="could each be the answer"):
        Trainer(model, "rows.csv", settings)
