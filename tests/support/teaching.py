"""What the tests of distillation share."""

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.training.distillation import answering
from support.rewards import count_calls
from support.rows import picture

SETTINGS = {"algorithm": "distill", "max_completion_length": 5, "val_fraction": 0, "report_rows": 0, "iters": 2}


def unlabelled(numbers, size=56):
    return [{"image": picture(size, size, seed), "question": "Colour?"} for seed in numbers]


def student(model, teacher, rows, callbacks=(), **settings):
    val_data = settings.pop("val_data", None)
    settings = {**SETTINGS, "teacher": teacher, "output_path": "run", **settings}
    settings |= {"val_fraction": None} if val_data else {}
    return Trainer(model, rows, settings, val_data=val_data, callbacks=callbacks)


def distill(model, teacher, rows, **settings):
    trainer = student(model, teacher, rows, **settings)
    trainer.train()
    return trainer


def watch_requests(monkeypatch):
    """The rows that the teacher is given, round by round."""
    return count_calls(monkeypatch, answering, "_answers", lambda _, __, own: [one.question.where.row for one in own])


def answers(trainer):
    return [example.conversation.turns[-1].text for example in trainer._run.splits.train]
