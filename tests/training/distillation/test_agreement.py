"""A score on a teacher's answers is agreement. Accuracy is taken only on the answers of a person."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.colours import SHADES, shade_rows
from support.ours import metrics, train, write_rows
from support.teaching import student, unlabelled

from mlx_vlmtrain import InputError, Trainer, load
from mlx_vlmtrain.preprocessing.trained_on import read_trained_on
from mlx_vlmtrain.training.distillation.targets import Targets

TRAINING = {"iters": 30, "learning_rate": 1e-2, "report_rows": 12}


@pytest.fixture(scope="module")
def teacher(tiny, tmp_path_factory):
    """It has learned to give each shade the next one's name, so it is always wrong."""
    folder, rows = tmp_path_factory.mktemp("teacher"), shade_rows(range(100, 124))
    for number, row in enumerate(rows, 101):
        row["messages"][-1]["content"][0]["text"] = SHADES[number % 3]
    train(tiny("qwen2_vl", seed=1), rows, iters=40, learning_rate=1e-2, cache=False, output_path=folder)
    return folder


def pictures(numbers):
    Path("pictures").mkdir(exist_ok=True)
    for number, row in zip(numbers, shade_rows(numbers)):
        row["images"][0].save(f"pictures/{number}.png")
    return "pictures"


def test_with_no_labels_there_is_only_agreement(tiny, teacher, capsys):
    result = student(tiny("qwen2_vl"), teacher, pictures(range(40)), val_fraction=0.25, **TRAINING).train()
    assert result.val_agreement == 1 and result.val_score is None and metrics("run", "val_agreement")
    assert result.evaluation.is_agreement and result.evaluation.tuned["exact_match"] == 1
    evaluation = load(adapter_path="run").evaluate()
    assert list(evaluation.to_dict()) == ["agreement"] and evaluation.tuned == result.evaluation.tuned
    report = re.sub(r"<style>.*?</style>", "", Path("run/report.html").read_text(), flags=re.DOTALL)
    for text in (report, str(result), str(evaluation)):
        assert "Agreement with the teacher" in text and "model-labelled" in text
        assert not re.search("accuracy|Better than|Reference", text + capsys.readouterr().err)
    assert list(json.loads(Path("run/run.json").read_text())["scores"]) == ["agreement"]
    assert all(json.loads(line)["model_labelled"] for line in Path("run/predictions.jsonl").read_text().splitlines())

    assert load(adapter_path="run").evaluate(shade_rows(range(50, 56))).tuned["exact_match"] == 0
    with pytest.raises(InputError, match="or its teacher, trained on all of these rows"):
        load(adapter_path="run").evaluate(shade_rows(range(100, 106)))

    pictures(range(40, 44))
    update = Trainer.update("run", config={"iters": 1})
    assert update.check().teacher["unanswered"] == 4 and update.train().finished
    assert "not compared, since no held-out row has a checked answer" in capsys.readouterr().err

    Path("run/teacher_answers.json").write_text('{"format_version": 1, "answers": [3]}')
    with pytest.raises(InputError, match=r"teacher_answers\.json is damaged"):
        load(adapter_path="run").evaluate()


def test_classes_are_counted_only_once_the_teacher_has_answered(tiny, teacher):
    def trainer():
        return student(tiny("qwen2_vl"), teacher, pictures(range(12)), val_data=shade_rows(range(50, 59)), iters=1)

    before = trainer().check()
    assert not before.classes and not before.warnings
    trainer().train()
    after = trainer().check()
    assert after.classes == dict.fromkeys(SHADES, 4) and not after.warnings


def test_another_teacher_does_not_inherit_a_runs_split(tiny):
    data = write_rows(shade_rows(range(20)))
    train(tiny("qwen2_vl"), data, iters=1, output_path="teacher")
    settings = {"val_fraction": None, "output_path": None, "choices": SHADES}
    assert student(tiny("qwen2_vl"), tiny("qwen2_vl"), data, **settings).train().val_loss
    assert not student(tiny("qwen2_vl"), "teacher", data, **settings).check().validation_rows


def test_a_search_that_is_stopped_keeps_the_teachers_pictures_out_of_validation(tiny, teacher, monkeypatch):
    def trainer(**settings):
        rows = shade_rows([*range(20), *range(100, 124)])
        return student(tiny("qwen2_vl"), teacher, rows, val_fraction=0.3, **settings)

    def stop(search):
        raise KeyboardInterrupt

    expected = trainer(output_path="first", iters=1)
    expected.train()  # so that the teacher has nothing left to answer
    monkeypatch.setattr("mlx_vlmtrain.auto.lifecycle.choose_settings", stop)
    with pytest.raises(KeyboardInterrupt):
        trainer(auto=True).train()
    assert read_trained_on(Path("run")).pictures == trainer(auto=True)._run.splits.trained_on.pictures
    assert trainer(auto=True)._run.splits.trained_on.pictures == expected._run.splits.trained_on.pictures


def labels(numbers):
    lines = [f"pictures/{number}.png,{SHADES[number % 3]}" for number in numbers]
    Path("labels.csv").write_text("\n".join(["image,answer", *lines]))
    return "labels.csv"


def test_labels_for_some_of_a_folder_take_the_place_of_its_rows(tiny, teacher):
    def names(examples, is_answered):
        own = [example for example in examples if example.conversation.is_answered == is_answered]
        return sorted(int(Path(example.images[0].source.name).stem) for example in own)

    models, folder, some = (tiny("qwen2_vl"), teacher), pictures(range(24)), labels(range(12))
    splits = student(*models, folder, val_data=some)._run.given_splits
    assert (names(splits.train, False), names(splits.validation, True)) == (list(range(12, 24)), list(range(12)))

    trainer = student(*models, [folder, some], val_fraction=0.3, iters=1)
    splits = trainer._run.given_splits
    rows = [*splits.train, *splits.validation]
    assert (names(rows, True), names(rows, False)) == (list(range(12)), list(range(12, 24)))
    trainer.train()
    evaluation = load(adapter_path="run").evaluate()
    assert evaluation.tuned["rows"] == len(names(splits.validation, True))
    assert evaluation.agreement.tuned["rows"] == len(splits.validation)
    with pytest.raises(InputError, match="No row of pictures is left for the teacher"):
        student(*models, [folder, labels(range(24))], output_path="other")


def test_the_luck_of_the_best_checkpoint_is_taken_off_the_agreement(tiny, teacher, monkeypatch):
    for module in ("reporting.report", "evaluation.held_out"):
        monkeypatch.setattr(f"mlx_vlmtrain.{module}.optimism_of", lambda *_, **__: 0.25)
    held_out = shade_rows(range(50, 53))
    result = student(tiny("qwen2_vl"), teacher, pictures(range(30)), val_data=held_out, **TRAINING).train()
    page = Path("run/report.html").read_text()
    assert page.count("on the rows that chose it") == 1 and "Agreement with the teacher</small><b>75%" in page
    assert "picked for its agreement" in str(result.evaluation)


def test_an_update_follows_a_teacher_that_has_changed(tiny, teacher):
    shutil.copytree(teacher, "teacher")
    student(tiny("qwen2_vl"), "teacher", pictures(range(4)), iters=1).train()
    assert Trainer.update("run").output_path == Path("run")
    assert Trainer.update("run", config={"choices": [*SHADES, "grey"]}).output_path != Path("run")
    train(tiny("qwen2_vl", seed=1), shade_rows(range(100, 124)), iters=1, output_path="teacher", overwrite=True)
    assert Trainer.update("run").output_path != Path("run")


def test_a_teacher_that_is_asked_another_question_is_said_to_answer_freely(tiny, teacher):
    def warnings(**settings):
        return " ".join(student(tiny("qwen2_vl"), teacher, pictures(range(3)), **settings).check().warnings)

    assert "answers freely" in warnings(prompt="What else?") and "answers freely" not in warnings()


def test_agreement_counts_the_answers_that_were_cut_short(tiny, monkeypatch, capsys):
    models, held_out = (
        (tiny("qwen2_vl"), tiny("qwen2_vl", seed=1)),
        {"val_data": unlabelled(range(5, 8)), "report_rows": 3},
    )
    trainer = student(*models, unlabelled(range(2)), **held_out)
    assert trainer.train().evaluation is None and "failed" not in capsys.readouterr().err
    with pytest.raises(InputError, match=r"No agreement is taken on 3 of 3 held-out rows.*max_completion_length"):
        trainer.evaluate()
    monkeypatch.setattr(Targets, "whole_answers", property(lambda own: own.splits.validation[:1]))
    result = student(*models, unlabelled(range(2)), **held_out, output_path="some").train()
    assert "No agreement is taken on 2 of 3" in str(result)


def test_fields_are_called_agreement_in_files_too(tiny):
    schema = {"type": "object", "properties": {"accuracy": {"enum": ["a", "b"]}}, "required": ["accuracy"]}
    Path("schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    settings = {"val_data": unlabelled(range(5, 7)), "json_schema": "schema.json", "max_completion_length": 150}
    result = student(tiny("qwen2_vl"), tiny("qwen2_vl"), unlabelled(range(2)), report_rows=2, **settings).train()
    tuned = result.evaluation.to_dict()["agreement"]["tuned"]
    assert tuned["field_agreement"] == result.val_agreement and list(tuned["fields"]) == ["accuracy"]
    assert "_accuracy" not in json.dumps(tuned) + Path("run/predictions.jsonl").read_text() + str(result.evaluation)


def test_accuracy_is_taken_on_a_persons_rows_alone(tiny, teacher):
    held_out = shade_rows(range(50, 59))
    for row in held_out[6:]:
        row["messages"].pop()
    result = student(tiny("qwen2_vl"), teacher, pictures(range(30)), val_data=held_out, **TRAINING).train()
    accuracy, agreement = result.evaluation, result.evaluation.agreement
    assert (accuracy.tuned["rows"], accuracy.tuned["exact_match"], accuracy.teacher["exact_match"]) == (6, 0, 0)
    assert (agreement.tuned["rows"], agreement.tuned["exact_match"]) == (9, 1)
    assert "Its teacher has 0%" in accuracy.verdict and "to 100%" in accuracy.verdict.partition("Agreement")[2]
    assert re.search(
        r"Exact match</small><b>0%.*Agreement with the teacher</small><b>100%",
        Path("run/report.html").read_text(),
        re.S,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"fast": True, "probe": True},
        {"augment": True, "lmbda": 0.5, "lora_dropout": 0.1},
        {"auto": True, "iters": None, "learning_rate": None},
    ],
    ids=str,
)
def test_the_ways_of_sft_serve_a_student_too(tiny, teacher, settings):
    trainer = student(tiny("qwen2_vl"), teacher, pictures(range(90)), val_fraction=0.2, **TRAINING | settings)
    folder = trainer.output_path
    assert trainer.check().teacher["unanswered"] == 90
    result = trainer.train()
    assert result.val_agreement > 0.9 and result.output_path == folder
