"""A score on a teacher's answers is agreement. Accuracy is taken only on the answers of a person."""

import json
import re
from pathlib import Path

import pytest
from support.colours import SHADES, shade_rows
from support.ours import metrics, train, write_rows
from support.teaching import student, unlabelled

from mlx_vlmtrain import InputError, Trainer, load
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
    assert "cannot be compared" not in capsys.readouterr().err

    Path("run/teacher_answers.json").write_text('{"format_version": 1, "answers": [3]}')
    with pytest.raises(InputError, match=r"teacher_answers\.json is damaged"):
        load(adapter_path="run").evaluate()


def test_another_teacher_does_not_inherit_a_runs_split(tiny):
    data = write_rows(shade_rows(range(20)))
    train(tiny("qwen2_vl"), data, iters=1, output_path="teacher")
    settings = {"val_fraction": None, "output_path": None, "choices": SHADES}
    assert student(tiny("qwen2_vl"), tiny("qwen2_vl"), data, **settings).train().val_loss
    assert not student(tiny("qwen2_vl"), "teacher", data, **settings).check().validation_rows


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
