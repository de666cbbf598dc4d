"""Several sources in one run."""

import json
import re
import shlex
from pathlib import Path

import mlx.core as mx
import pytest
from support.checking import training_rows
from support.manual import DOCS, examples, run_example
from support.ours import losses, metrics, train
from support.rows import picture

from mlx_vlmtrain import DataSource, InputError, LossTerm, Trainer, check, evaluate, lora
from mlx_vlmtrain.cli import run_command


def asked(count, first=0, **cells):
    return [
        {"image": picture(30, 30, first + n), "question": f"Q{first + n}", "answer": "red", **cells}
        for n in range(count)
    ]


@pytest.fixture
def on_disk():
    Path("captions").mkdir()
    for number in range(10):
        for offset, name in enumerate((f"r{number}.png", f"s{number}.png", f"captions/{number}.png")):
            picture(30, 30, 3 * number + offset).save(name)
        Path(f"captions/{number}.txt").write_text("a cat")
    Path("receipts.csv").write_text("image,question,answer\n" + "".join(f"r{n}.png,Total?,{n}\n" for n in range(10)))
    Path("signs.csv").write_text("photo,wording,city\n" + "".join(f"s{n}.png,left,x\n" for n in range(10)))


def test_the_documented_file_trains_repeats_and_scores(tiny, on_disk, capsys, monkeypatch):
    Path("mix.yaml").write_text(re.search(r"```yaml\n(.*?)```", (DOCS / "mixing.md").read_text(), re.DOTALL)[1])
    flags = ["--model", str(tiny("qwen2_vl")), "--iters", "1", "--report-rows", "0", "--output-path", "run"]
    assert run_command(lora.command, ["-c", "mix.yaml", *flags]) == 0
    said = capsys.readouterr().err
    assert "Source   signs: 9 to train on at weight 3, so 27 an epoch, 1 for validation" in said
    assert re.search(r"validation loss [\d.]+ \(receipts.csv [\d.]+, captions [\d.]+, signs [\d.]+\)", said)
    assert "Loss on signs" in Path("run/report.html").read_text()

    command = shlex.split(json.loads(Path("run/run.json").read_text())["command"])
    assert run_command(lora.command, command[3:]) == 0 and "already finished" in capsys.readouterr().err
    assert run_command(lora.command, [word.replace('"weight": 3', '"weight": 2') for word in command[3:]]) == 2
    assert "the source weights" in capsys.readouterr().err

    monkeypatch.chdir("captions")
    assert run_command(evaluate.command, ["--adapter-path", "../run", "--max-tokens", "2"]) == 0
    predictions = [json.loads(line) for line in Path("../run/evaluate-predictions.jsonl").read_text().splitlines()]
    assert {line["question"] for line in predictions} == {"Total?", "Describe the picture.", "Read the sign."}


def test_the_documented_program(tiny, on_disk):
    (code,) = examples("mixing.md")
    summary = run_example(code.replace('"smolvlm"', repr(str(tiny("qwen2_vl")))))["trainer"].check()
    assert [(source["name"], source["rows_per_epoch"]) for source in summary.sources] == [
        ("receipts.csv", 9),
        ("captions", 4),
    ]


def test_the_runs_columns_apply_where_they_exist(tiny, on_disk, capsys):
    flags = ["--model", str(tiny("qwen2_vl")), *shlex.split("--data receipts.csv --data signs.csv --prompt Q --json")]
    assert run_command(check.command, [*flags, "--columns", "answer=wording"]) == 0
    assert [source["layout"].split(",")[0] for source in json.loads(capsys.readouterr().out)["sources"]] == [
        "columns (answer=answer",
        "columns (answer=wording",
    ]
    assert run_command(check.command, [*flags, "--columns", "answer=wording", "system=nope"]) == 2
    assert "column 'nope'" in capsys.readouterr().err


def test_weights_set_the_length_of_an_epoch(tiny):
    data = [DataSource(asked(4), weight=2.5), DataSource(asked(6, 10), weight=1 / 3), DataSource(asked(2, 20))]
    summary = Trainer(tiny("qwen2_vl"), data, {"val_fraction": 0, "batch_size": 3, "epochs": 6}).check()
    assert ([source["rows_per_epoch"] for source in summary.sources], summary.updates) == ([10, 2, 2], 6 * 5)


def test_each_source_has_its_own_validation_loss_and_no_picture_is_on_both_sides(tiny):
    first, second = asked(6), asked(4, answer="blue and green") + asked(4, 30, answer="blue")
    trainer = train(
        tiny("qwen2_vl"), [DataSource(first, name="a"), DataSource(second, name="b")], iters=1, val_fraction=0.3
    )
    trained, (line,) = "".join(training_rows(trainer)), metrics("run", "val_loss")
    everything = []
    for name, rows in (("a", first), ("b", second)):
        own = [row for row in rows if f"{row['question']}<" not in trained]  # each picture has one question
        assert line[f"val_loss/{name}"] == pytest.approx(losses(trainer.model, own).mean(), abs=1e-4)
        everything += own
    assert len(everything) == trainer.check().validation_rows  # so none of those shares a picture with training
    assert line["val_loss"] == pytest.approx(losses(trainer.model, everything).mean(), abs=1e-4)


def test_pairs_that_first_come_in_a_later_epoch_have_their_reference(tiny):
    pairs = [{"image": picture(30, 30, n), "prompt": "Q", "chosen": "red", "rejected": "blue"} for n in range(4)]
    train(tiny("qwen2_vl"), DataSource(pairs, weight=0.5), algorithm="dpo", epochs=2, learning_rate=0)
    assert [line["loss"] for line in metrics("run")] == pytest.approx([0.6931] * 2, abs=1e-3)


def test_a_bad_row_names_its_source(tiny):
    with pytest.raises(InputError, match="extra row 1: the answer"):
        Trainer(tiny("qwen2_vl"), [DataSource(asked(2)), DataSource(asked(1, answer="") + asked(1), name="extra")])


@pytest.mark.parametrize("settings", [{"weight": 0}, {"weight": "heavy"}, {"wieght": 2}, {"box_format": "yolo"}])
def test_a_sources_settings_are_checked(settings):
    with pytest.raises(InputError):
        DataSource("rows.csv", **settings)


def test_a_loss_term_gets_its_column_whatever_its_size(tiny):
    seen = []

    class Long(LossTerm):
        fields = ("embedding",)

        def __call__(self, row):
            seen.append(len(row.fields["embedding"]))
            return mx.array(0.0)

    settings = {"iters": 1, "output_path": "run", "report_rows": 0}
    trainer = Trainer(tiny("qwen2_vl"), asked(1, embedding=[0.5] * 768), settings, loss_terms=[Long()])
    trainer.train()
    assert set(seen) == {768} and not trainer.check().warnings
