"""What a student is taught: within choices or a schema, in other tokens, and from pictures of another size."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.colours import SHADES, shade_rows
from support.ours import losses, metrics, train, write_rows
from support.rows import picture, row
from support.teaching import answers, distill, student, unlabelled

from mlx_vlmtrain import InputError, Trainer, load
from mlx_vlmtrain.data.example import TOP_TOKENS, TopLogprobs
from mlx_vlmtrain.inference.generator import Generator
from mlx_vlmtrain.training.distillation.targets import along_choice

CHOICES = ["red", "red and green", "blue", "yes, it is"]
SCHEMA = {"type": "object", "properties": {"is": {"enum": ["red", "blue"]}}, "required": ["is"]}
SCHEMA |= {"additionalProperties": False}


@pytest.fixture
def models(tiny):
    return tiny("qwen2_vl"), tiny("qwen2_vl", seed=1)


def rows_of(trainer):
    return trainer._run.splits.train


def test_the_tokens_of_a_choice_multiply_to_its_probability():
    random = np.random.default_rng(0)
    tokens = np.array([[first, second, 99] for first in range(30) for second in range(3)] + [[0, 99, -1]])
    logprobs = random.normal(-400, 3, len(tokens))
    for choice in (int(logprobs.argmax()), len(tokens) - 1):
        logprobs[choice] = logprobs.max() + 1
        top = along_choice(tokens, logprobs, choice)
        own = top.logprobs[:, :-1][top.tokens == tokens[choice, : len(top.tokens), None]]
        assert own.sum() == pytest.approx(logprobs[choice] - np.logaddexp.reduce(logprobs), abs=1e-5)
        assert np.exp(top.logprobs).sum(axis=1) == pytest.approx(1) and -np.inf < top.logprobs[0, TOP_TOKENS]


def test_a_teacher_keeps_to_choices_and_so_does_its_student(models):
    rows = unlabelled(range(4))
    trainer = distill(*models, rows, choices=CHOICES)
    predicted = load(models[1]).predict(rows, choices=CHOICES)
    assert answers(trainer) == [own["answer"] for own in predicted]
    for example, own in zip(rows_of(trainer), predicted):
        top, ids = example.teacher_logprobs, np.array(example.sequences[0].target_ids)
        assert np.exp(top.logprobs[:, :-1][top.tokens == ids[:, None]].sum()) == pytest.approx(own["confidence"], 1e-4)
    assert list(load(adapter_path="run")._spec.metadata.choices) == CHOICES


def test_a_persons_choice_overrules_the_teachers(models, capsys):
    (theirs,) = (own["answer"] for own in load(models[1]).predict(unlabelled([0]), choices=CHOICES))
    other = next(choice for choice in CHOICES if choice != theirs)
    rows = [unlabelled([0])[0] | {"answer": other}]
    distill(*models, rows, choices=CHOICES, beta=1, lmbda=1)
    assert metrics("run")[0]["loss"] == pytest.approx(losses(load(models[0]), rows).mean(), rel=1e-5)
    assert "the teacher would choose otherwise" in capsys.readouterr().err
    with pytest.raises(InputError, match="row 1 has the answer 'pink', which is not among"):
        student(*models, [rows[0] | {"answer": "pink"}], choices=CHOICES)


def test_subfolders_are_answers_only_if_they_are_the_choices(models):
    for number, own in enumerate(unlabelled(range(4))):
        Path(f"trip/{2023 + number % 2}").mkdir(parents=True, exist_ok=True)
        own["image"].save(f"trip/{2023 + number % 2}/{number}.png")
    for settings in ({}, {"choices": CHOICES}):
        with pytest.raises(InputError, match=r"subfolders '2023', '2024'.*ignore=\[.answers.\]"):
            student(*models, "trip", prompt="Colour?", **settings)
    assert student(*models, "trip", prompt="Year?", choices=["2023", "2024"]).check().teacher["own_answers"] == 4
    trainer = student(*models, "trip", prompt="Colour?", choices=CHOICES, ignore=["answers"])
    assert "(no answer)" in str(trainer.row(0)) and not trainer.check().warnings
    assert trainer.train().finished and set(answers(trainer)) <= set(CHOICES)
    assert trainer.model.evaluate([unlabelled([9])[0] | {"answer": "blue"}]).predictions[0].references == ("blue",)


def test_unchecked_guesses_are_held_out_like_rows_with_no_answer(models):
    rows = [{"image": f"{n}.png", "question": "Colour?"} for n in range(12)]
    for number, own in enumerate(unlabelled(range(12))):
        own["image"].save(f"{number}.png")
    load(models[0]).predict(rows, "guesses.csv", choices=["one", "two"])
    summary = student(*models, "guesses.csv", choices=CHOICES, val_fraction=0.3).check()
    assert summary.validation_rows and summary.rows + summary.validation_rows == 12 and not summary.warnings
    with pytest.raises(InputError, match="nobody has checked any"):
        student(*models, "guesses.csv", choices=CHOICES, unchecked="skip")


def test_the_teacher_answers_in_place_of_unchecked_guesses(models):
    rows = write_rows([{"images": [own["image"]], "question": "Colour?"} for own in unlabelled(range(3))])
    load(models[0]).predict(rows, "guesses.csv", choices=["one", "two"])
    trainer = distill(*models, "guesses.csv", choices=CHOICES)
    assert answers(trainer) == [own["answer"] for own in load(models[1]).predict(rows, choices=CHOICES)]


@pytest.mark.parametrize("lmbda", [0, 1])
def test_a_teachers_probabilities_keep_to_a_schema(models, lmbda):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    rows = [*unlabelled(range(2)), unlabelled([2])[0] | {"answer": '{"is": "red"}'}]
    trainer = distill(*models, rows, json_schema="schema.json", max_completion_length=150, beta=1, lmbda=lmbda)
    assert all(json.loads(answer)["is"] in ("red", "blue") for answer in answers(trainer))
    vocabulary = trainer._run.spec.example_builder.renderer.vocabulary
    for top in (example.teacher_logprobs for example in rows_of(trainer)):
        first = {vocabulary.decode([token]).strip() for token in top.tokens[0][top.logprobs[0, :-1] > -np.inf]}
        assert "{" in first and first <= {"{", ""} and np.exp(top.logprobs).sum(axis=1) == pytest.approx(1, 1e-5)
    assert all(0 < line["loss"] < 31 and line["grad_norm"] > 0 for line in metrics("run"))
    assert trainer.model._spec.metadata.schema == SCHEMA
    with pytest.raises(InputError, match="row 1 does not keep to the teacher's schema: 'pink' is not one of"):
        student(*models, [rows[2] | {"answer": '{"is": "pink"}'}], json_schema="schema.json")


def renumbered(folder):
    """A model whose vocabulary has the same size and tokens, of which two have changed places."""
    file = Path(shutil.copytree(folder, "renumbered"), "tokenizer.json")
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["red"], ids["blue"] = ids["blue"], ids["red"]
    file.write_text(json.dumps(tokenizer))
    return file.parent


def retemplated(folder):
    file = Path(shutil.copytree(folder, "retemplated"), "chat_template.jinja")
    file.write_text(file.read_text().replace("<|im_end|>", " <|im_end|>"))
    return file.parent


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [
        (lambda tiny: renumbered(tiny("qwen2_vl")), "vocabularies differ in 2 of"),
        (lambda tiny: retemplated(tiny("qwen2_vl")), "chat templates write an answer with different tokens"),
        (lambda tiny: tiny("idefics3"), "vocabularies differ"),
    ],
)
def test_other_tokens_are_learned_as_text_and_that_is_said_first(tiny, teacher, cause):
    rows = [*unlabelled(range(2)), unlabelled([2])[0] | {"answer": "blue"}]
    trainer = student(tiny("qwen2_vl"), teacher(tiny), rows, choices=CHOICES, beta=0.5, lmbda=0.5)
    assert any(cause in warning and "text alone" in warning for warning in trainer.check().warnings)
    trainer.train()
    answered = [own | {"answer": answer} for own, answer in zip(rows, answers(trainer))]
    assert metrics("run")[0]["loss"] == pytest.approx(losses(load(tiny("qwen2_vl")), answered).mean(), rel=1e-5)
    assert answers(trainer)[2] == "blue"


def test_an_answer_that_was_cut_short_is_learned_with_no_end(tiny):
    for teacher in ("idefics3", "qwen2_5_vl"):
        trainer = distill(tiny("qwen2_vl"), tiny(teacher), unlabelled(range(2)), output_path=teacher)
        stops = trainer._run.spec.example_builder.renderer.stop_ids
        assert all(stops.isdisjoint(example.sequences[0].target_ids) for example in rows_of(trainer))
        assert any("reached max_completion_length in 2 rows" in warning for warning in trainer.check().warnings)


@pytest.mark.parametrize("lmbda", [0, 1])
def test_a_table_that_is_only_padded_further_gives_probabilities(tiny, lmbda):
    padded = Path(shutil.copytree(tiny("qwen2_vl"), "padded"))
    tensors, config = load_file(padded / "model.safetensors"), json.loads((padded / "config.json").read_text())
    (name,) = (name for name in tensors if "embed_tokens" in name)
    tensors[name] = np.pad(tensors[name], [(0, 64), (0, 0)])
    save_file(tensors, padded / "model.safetensors", {"format": "pt"})
    (padded / "config.json").write_text(json.dumps(config | {"vocab_size": len(tensors[name])}))
    for number, pair in enumerate([(padded, tiny("qwen2_vl")), (tiny("qwen2_vl"), padded)]):
        trainer = distill(*pair, unlabelled(range(2)), lmbda=lmbda, iters=1, output_path=str(number))
        assert not trainer.check().teacher["is_text"] and abs(metrics(str(number))[0]["loss"]) < 0.01


def test_tokens_past_the_students_table_join_the_rest():
    top = TopLogprobs(np.array([[9, 2]]), np.log([[0.5, 0.3, 0.2]])).within(5)
    assert top.tokens.tolist() == [[-1, 2]] and np.exp(top.logprobs) == pytest.approx(np.array([[0, 0.3, 0.7]]))


def test_each_model_has_its_own_picture_size_and_bits(models):
    rows, theirs = unlabelled(range(2), size=168), {"teacher_max_image_tokens": 16, "teacher_quantization_bits": 4}
    trainer = distill(*models, rows, max_image_tokens=4, choices=CHOICES, **theirs)
    assert [example.images[0].geometry.tokens for example in rows_of(trainer)] == [4, 4]
    stored = [np.exp(own.choices) for own in trainer._run.teacher.teacher.answers.values()]
    predicted = load(models[1], max_image_tokens=16, quantization_bits=4).predict(rows, choices=CHOICES)
    assert [own.max() / own.sum() for own in stored] == pytest.approx([own["confidence"] for own in predicted], 1e-4)


@pytest.mark.parametrize(("size", "written"), [(4, [14, 0, 28, 56]), (16, [28, 0, 56, 112])])
def test_boxes_in_the_teachers_pixels_are_written_in_the_students(tiny, monkeypatch, size, written):
    text = json.dumps([{"bbox_2d": [28, 0, 56, 112], "label": "cat"}])
    monkeypatch.setattr(Generator, "reply_and_reasoning", lambda *_: (text, ""))
    model = tiny("qwen2_5_vl")
    trainer = distill(model, model, unlabelled([0], size=112), max_image_tokens=size, lmbda=1)
    assert json.loads(answers(trainer)[0])[0]["bbox_2d"] == written
    assert (rows_of(trainer)[0].teacher_logprobs is None) == (size == 4) == (not metrics("run")[0]["on_policy"])


def test_rows_that_the_teacher_leaves_blank_are_counted(models, monkeypatch):
    replies = {1: "", 2: "red", 3: "blue"}
    monkeypatch.setattr(Generator, "reply_and_reasoning", lambda _, asked, *rest: (replies[asked.where.row], ""))
    trainer = distill(*models, unlabelled(range(3)))
    assert answers(trainer) == ["red", "blue"] and "Left out 1 row, such as row 1" in str(trainer.check())
    with pytest.raises(InputError, match=r"No row of .* is left to train on. Left out 1 row"):
        distill(*models, unlabelled(range(1)), output_path="none")


@pytest.mark.slow
def test_a_thinking_teacher_passes_on_its_reasoning(tiny):
    rows = [row([picture(56, 56), "Colour?"], "<think>It is dark.</think>red")]
    model = tiny("qwen3_5")
    train(model, rows, iters=60, learning_rate=1e-2, output_path="teacher")
    settings = {"max_completion_length": 40, "include_trained": True}
    trainer = distill(model, "teacher", [{"image": picture(56, 56)}], **settings)
    (example,) = rows_of(trainer)
    assert (example.conversation.turns[-1].reasoning, answers(trainer)) == ("It is dark.", ["red"])
    assert example.sequences[0].key == Trainer(model, rows)._run.splits.train[0].sequences[0].key
    assert trainer.model._spec.metadata.answers_think


def test_a_run_teaches_with_its_own_question_classes_and_size(tiny):
    model, labelled = tiny("qwen2_vl"), write_rows(shade_rows(range(12)))
    train(model, labelled, iters=1, max_image_tokens=1, system="Be brief.", output_path="teacher")
    Path("pictures").mkdir()
    for number, own in enumerate(shade_rows(range(30))):
        own["images"][0].save(f"pictures/{number}.png")
    trainer = student(model, "teacher", "pictures", val_fraction=0.5)
    summary, (request, *_) = trainer.check(), trainer._run.teacher.requests.values()
    assert (summary.teacher["constraint"], summary.teacher["image_tokens"]) == (f"{len(SHADES)} classes", 1)
    assert [turn.text for turn in request.question.turns] == ["Be brief.", "Colour?"]
    held_out = [int(Path(example.images[0].source.name).stem) for example in trainer._run.splits.validation]
    assert held_out and min(held_out) >= 12  # since the teacher would pass on what it learned of the others
    with pytest.raises(InputError, match="teacher is part of the run"):
        distill(model, "teacher", "pictures", output_path="teacher", overwrite=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": None}, "needs a model to learn from"),
        ({"teacher": "./nowhere"}, "The teacher ./nowhere cannot be used"),
        ({"algorithm": "sft"}, 'teacher is not used by algorithm="sft". Give algorithm="distill"'),
        ({"beta": 2}, "it is a share. Give 0 to 1"),
        ({"choices": [1, 2]}, "a list of texts, each in quotes"),
        ({"choices": CHOICES, "thinking": True}, "no room to think"),
        ({"max_memory_gb": 0.001}, r"The teacher .* is too large.*teacher_quantization_bits=4"),
        (
            {"max_memory_gb": 0.003, "lmbda": 0.5},
            "both models' weights.*Without lmbda, the teacher runs first and alone",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(models, settings, message):
    settings = {"teacher": models[1]} | settings
    with pytest.raises(InputError, match=message):
        student(models[0], settings.pop("teacher"), unlabelled(range(2)), **settings)
