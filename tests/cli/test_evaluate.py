import json
from pathlib import Path

import pytest
from support.ours import metrics, train, write_rows
from support.rows import picture, row

from mlx_vlmtrain import evaluate
from mlx_vlmtrain.cli import run_command

COLOURS = ["red", "blue", "green", "yes"]
ROWS = [row([picture(56 + 28 * (seed % 2), 56, seed), "Colour?"], answer) for seed, answer in enumerate(COLOURS)]


def test_the_command(tiny, capsys):
    data = write_rows(ROWS)
    held = train(tiny("qwen2_vl"), data, iters=2, val_fraction=0.5, seed=1).check().validation_rows
    Path("run/predictions.jsonl").write_text("the report's")
    capsys.readouterr()

    def command(*words):
        return run_command(evaluate.command, ["--max-tokens", "2", "--adapter-path", *words]), capsys.readouterr()

    code, printed = command("run", "--json")
    scores = json.loads(printed.out)
    assert code == 0 and list(scores) == ["base", "tuned", "swapped"] and scores["tuned"]["rows"] == held
    assert scores["tuned"]["loss"] == pytest.approx(metrics("run", "val_loss")[-1]["val_loss"], abs=1e-5)

    code, printed = command(
        "run/best", "--data", data, "--max-rows", "3", "--predictions", "answers.jsonl", "--include-trained"
    )
    assert code == 0 and "3 rows, 95% intervals" in printed.out
    saved = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert len(saved) == 3 and len(Path("run/evaluate-predictions.jsonl").read_text().splitlines()) == held
    assert Path("run/predictions.jsonl").read_text() == "the report's"
    for line in saved:
        number = int(line["where"].rpartition(":")[2]) - 1
        assert line["references"] == [COLOURS[number]] and line["images"][0].endswith(f"rows-{number}-0.png")
        assert line["question"] == "Colour?" and all(
            line["scores"][name]["loss"] > 0 and name in line for name in scores
        )

    code, printed = command("run", "--max-memory-gb", "0.0001")
    assert code == 2 and "0.0001 GB" in printed.err and "--max-memory-gb" in printed.err

    write_rows([row([picture(56, 56, 50 + seed), "Colour?"], "red") for seed in range(4)])
    code, printed = command("run")
    assert code == 2 and "the data has changed" in printed.err
    train(tiny("qwen2_vl"), ROWS, iters=1, output_path="from-python")
    code, printed = command("from-python")
    assert code == 2 and "Give --data" in printed.err
