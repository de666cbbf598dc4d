"""What users stored with a release opens whole, and what they left unfinished continues.

A new run may hold out other rows than a release did, so its losses are compared only where the rows are not left to it.
"""

import csv
import json
import shutil
from pathlib import Path

import PIL
import pytest
import release_runs
from filelock import FileLock
from release_runs import HALF, PAUSED, PICTURES, WORK, lora, predict, scores, trainer
from release_surface import json_lines, printed
from support import ours

from mlx_vlmtrain import Trainer, export_adapter, load
from mlx_vlmtrain import predict as predict_command
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.inference.generator import Generator

FIRST, SECOND = "4f15151", "976bd51"
ROUNDING = 1e-5  # another CPU's BLAS adds in another order

pytestmark = pytest.mark.usefixtures("on_cpu")


def restore(release):
    """Puts a release's files in the working directory, and returns what it computed from them."""
    for folder in ("model", "data"):
        shutil.copytree(Path(__file__).with_name(FIRST) / folder, folder)
    shutil.copytree(Path(__file__).with_name(release), ".", dirs_exist_ok=True)
    if release == SECOND:  # its runs are opened as if where they were made, and the first's as if they were moved
        for record in (*Path("runs").glob("*/*.json"), *Path("runs").glob("*/best/*.json")):
            record.write_text(record.read_text().replace(str(WORK), str(Path.cwd())))
    return json.loads(Path("expected.json").read_text())


def assert_losses(folder, expected):
    """A run may log more than it did, but not in more updates."""
    found = release_runs.losses(folder)
    assert {name: found.get(name) for name in expected} == pytest.approx(expected, abs=ROUNDING)
    assert {name.split()[-1] for name in found} - {"0"} == {name.split()[-1] for name in expected} - {"0"}


def assert_continued(folder, command, expected):
    """The updates that the release made are kept with their times, and no other run is begun."""
    runs, made = set(Path("runs").iterdir()), json_lines(Path(folder, "metrics.jsonl"))
    command()
    assert json_lines(Path(folder, "metrics.jsonl"))[: len(made)] == made
    assert set(Path("runs").iterdir()) == runs
    assert_losses(folder, expected)


def table(file):
    with open(file, encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def cached(folder):
    """An entry that is computed again is renamed into place, and so gets another inode."""
    return {file: file.stat().st_ino for file in Path(folder).rglob("*.safetensors")}


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_an_adapter_gives_the_same_losses_and_exports(release):
    expected = restore(release)
    folder = expected["folders"]["finished"]
    found = ours.losses(load("model", folder), release_runs.rows())
    assert found.tolist() == pytest.approx(expected["adapter losses"], abs=ROUNDING)
    assert export_adapter(folder, "hf", "fused", model="model").logit_difference < 1e-3


def test_a_checkpoint_loads_alone():
    expected = restore(SECOND)
    shutil.move(Path(expected["folders"]["finished"], "checkpoints/step-000003"), "alone")
    found = ours.losses(load("model", "alone"), release_runs.rows())
    assert found.tolist() == pytest.approx(expected["adapter losses"], abs=ROUNDING)


def test_an_adapter_has_the_prompt_and_columns_of_its_run():
    folder = restore(FIRST)["folders"]["finished"]
    Path("data/new.csv").write_text("image,colour,shape\nrows-1-0.png,grey,round\n")
    load("model", folder).evaluate("data/new.csv", max_tokens=1).save_predictions("answers.jsonl")
    (row,) = json_lines("answers.jsonl")
    assert (row["question"], row["references"]) == ("What colour is this?", ["grey"])


def test_a_reward_model_gives_the_same_scores():
    expected = restore(SECOND)
    lines = printed("predict", "--adapter-path", "runs/judge", "--data", "data/preferences.jsonl").splitlines()
    found = [row[name] for row in map(json.loads, lines) for name in ("score", "rejected_score")]
    assert found == pytest.approx(expected["scores"], abs=ROUNDING)


@pytest.mark.parametrize("directory", [".", "data"])
@pytest.mark.parametrize(("release", "last"), [(FIRST, "val_loss 4"), (SECOND, "val_loss 3")])
def test_a_finished_run_is_scored_on_the_rows_that_it_held_out(monkeypatch, release, last, directory):
    expected = restore(release)
    adapter, model = Path(expected["folders"]["finished"]).resolve(), Path("model").resolve()
    monkeypatch.chdir(directory)
    found = scores(adapter, "--model", model)
    assert found["loss"] == pytest.approx(expected["losses"]["finished"][last], abs=ROUNDING)
    if release == SECOND:
        rows = json_lines(adapter / "evaluate-predictions.jsonl")
        assert [row["where"] for row in rows] == expected["held out"]["finished"]


@pytest.mark.parametrize("folder", ["data", "moved"])
def test_a_run_that_goes_on_from_an_old_one_holds_out_nothing_that_it_trained_on(folder):
    expected = restore(SECOND)
    Path("data").rename(folder)
    settings = {"adapter_path": expected["folders"]["finished"], "val_fraction": 0.6, "seed": 3}
    held = Trainer("model", f"{folder}/questions.jsonl", settings)._run.splits.validation
    assert {str(row.conversation.where) for row in held} == set(expected["held out"]["finished"])


def test_a_finished_run_is_found_and_left_alone():
    expected = restore(SECOND)
    assert_continued(expected["folders"]["finished"], lambda: lora("finished"), expected["losses"]["finished"])


def test_a_run_that_stopped_early_is_scored_on_the_rows_that_it_held_out():
    expected = restore(SECOND)
    folder, losses = expected["folders"]["stopped early"], expected["losses"]["stopped early"]
    best, last = (pytest.approx(losses[f"val_loss {step}"], abs=ROUNDING) for step in (1, 2))
    assert scores(f"{folder}/best")["loss"] == best
    assert scores(folder, "--predictions", "answers.jsonl")["loss"] in (best, last)
    assert [row["where"] for row in json_lines("answers.jsonl")] == expected["held out"]["stopped early"]


def test_a_run_that_stopped_early_stays_so_until_that_setting_is_dropped():
    expected = restore(SECOND)
    folder = expected["folders"]["stopped early"]
    assert_continued(folder, lambda: lora("stopped early", "--early-stopping", 1), release_runs.losses(folder))
    assert_continued(folder, lambda: lora("stopped early"), expected["losses"]["stopped early"])


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "sft"), (FIRST, "dpo"), (FIRST, "term"), (SECOND, "held-out term")]
)
def test_a_paused_trainer_is_found_and_continues_to_the_same_losses(release, name):
    expected = restore(release)
    assert_continued(expected["folders"][name], trainer(name).train, expected["losses"][name])


@pytest.mark.parametrize("name", PAUSED)
def test_a_paused_command_is_found_and_continues_to_the_same_losses(name):
    expected = restore(SECOND)
    assert_continued(expected["folders"][name], lambda: lora(name), expected["losses"][name])


def test_a_paused_run_continues_in_a_named_folder_and_is_then_scored_on_its_own_rows():
    expected = restore(SECOND)
    folder, losses = shutil.move(expected["folders"]["fast"], "runs/moved"), expected["losses"]["fast"]
    assert_continued(folder, lambda: lora("fast", "--output-path", folder), losses)
    assert scores(folder)["loss"] == pytest.approx(losses["val_loss 3"], abs=ROUNDING)


@pytest.mark.parametrize("name", PAUSED)
def test_a_new_run_has_the_same_losses_and_computes_no_feature_or_prefix_again(monkeypatch, name):
    expected = restore(SECOND)
    monkeypatch.setattr(PIL, "__version__", expected["pillow"])  # part of each key
    before = cached("cache")
    lora(name, "--val-fraction", 0, "--output-path", "new", "--label-smoothing", 0)  # as the changelog says
    assert_losses("new", expected["losses without validation"][name])
    assert before and cached("cache") == before


def test_a_new_run_with_a_loss_term_has_the_same_losses_and_computes_no_feature_again(monkeypatch):
    expected = restore(FIRST)
    monkeypatch.setattr(PIL, "__version__", expected["pillow"])
    before = cached("cache")
    trainer("term", output_path="new").train()
    assert_losses("new", expected["losses"]["term"])
    assert before and cached("cache") == before


@pytest.mark.parametrize(
    ("release", "words"), [(FIRST, ["--val-fraction", 0, "--output-path", "from-yaml"]), (SECOND, [])]
)
def test_a_yaml_file_means_the_same_run(release, words):
    expected = restore(release)
    printed("lora", "-c", "settings.yaml", *words)
    assert_losses("from-yaml", expected["losses"]["yaml"])


def test_an_audit_is_repeated_over_its_own_file_with_the_same_ranking():
    folder, before = restore(SECOND)["folders"]["finished"], table("audit/suspects.csv")
    printed("audit", "--adapter-path", folder, "--output-path", "audit", "--max-tokens", 1)
    for old, new in zip(before, table("audit/suspects.csv"), strict=True):
        assert old.keys() <= new.keys()
        assert all(old[name] == new[name] for name in ("rank", "where", "question", "given"))
        assert float(new["suspicion"]) == pytest.approx(float(old["suspicion"]), abs=ROUNDING)


@pytest.fixture
def predicted():
    """The second release's files, with the pictures at the paths that `predict` wrote down."""
    expected = restore(SECOND)
    with FileLock(f"{PICTURES}.lock"):
        shutil.copytree("data/tiles", PICTURES, dirs_exist_ok=True)
        yield expected
        shutil.rmtree(PICTURES)


@pytest.fixture
def answered(monkeypatch):
    """Collects the questions that are put to the model."""
    asked, answers = [], Generator.answers

    def noting(generator, engine, questions, *others):
        asked.extend(questions)
        return answers(generator, engine, questions, *others)

    monkeypatch.setattr(Generator, "answers", noting)
    return asked


@pytest.mark.parametrize(("name", "read"), [("half.csv", table), ("half.jsonl", json_lines)])
def test_a_half_finished_predict_computes_only_the_other_answers_and_loses_no_row(predicted, answered, name, read):
    before, answers = read(name), predicted["answers"]
    predict(predicted["folders"]["finished"], name)
    after = read(name)
    assert len(before) == HALF and all(old.items() <= new.items() for old, new in zip(before, after))
    assert [(row["where"], row["answer"]) for row in after] == [(row["where"], row["answer"]) for row in answers]
    assert len(answered) == len(answers) - HALF - 1


def test_a_finished_predict_answers_only_for_a_picture_that_was_added(predicted, answered):
    before = table("whole.csv")
    shutil.copy("data/red.png", PICTURES / "red/12.png")
    predict(predicted["folders"]["finished"], "whole.csv")
    *after, added = table("whole.csv")
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=True))
    assert added["where"] == "red/12.png" and len(answered) == 1


def test_corrections_to_a_file_of_predict_are_kept_and_trained(predicted):
    rows = [row | {"answer": f"tile {index}"} for index, row in enumerate(table("whole.csv"))]
    with open("whole.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    words = ["--adapter-path", predicted["folders"]["finished"], "--data", str(PICTURES), "--prompt", "Which colour?"]
    run_command(predict_command.command, [*words, "--choices", "red", "green", "blue", "--output-path", "whole.csv"])
    assert [row["answer"] for row in table("whole.csv")] == [row["answer"] for row in rows]
    summary = json.loads(printed("check", "--model", "model", "--data", "whole.csv", "--val-fraction", 0, "--json"))
    assert summary["rows"] == len(rows) and "tile 0" in json.dumps(summary["sample"])
