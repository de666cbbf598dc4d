"""The public surface as plain values: names, signatures, attributes and flags."""

import argparse
import inspect
from importlib import import_module
from unittest.mock import patch

import mlx.nn as nn

import mlx_vlmtrain
from mlx_vlmtrain import Collator, LossTerm, TrainConfig, Trainer, export_adapter

COMMANDS = ("lora", "check", "generate", "evaluate", "export")
MADE_BY_THE_PRODUCT = ("Batch", "Model")  # so their constructors are not public


def parameters(function):
    """For each: its name, its kind, and its default if it has one."""
    return [
        [item.name, item.kind.name, *([] if item.default is item.empty else [repr(item.default)])]
        for item in inspect.signature(function).parameters.values()
    ]


def members(value):
    """The parameters of each public method, and None for each other public attribute."""
    inherited = set(dir(nn.Module) + dir(ValueError))
    names = [name for name in dir(value) if name == "_repr_html_" or not name.startswith("_")]
    found = {}
    for name in sorted({*names, "__call__"} - inherited):
        member = inspect.getattr_static(value, name, None)
        if inspect.isfunction(member):
            found[name] = parameters(member)
        elif name != "__call__":
            found[name] = None
    return found


def flags(command):
    class Built(Exception):
        pass

    def caught(parser, *_):
        raise Built(parser)

    with patch.object(argparse.ArgumentParser, "parse_known_args", caught):
        try:
            import_module(f"mlx_vlmtrain.{command}").command([])
        except Built as built:
            actions = built.args[0]._actions
    return {
        flag: {"values": action.nargs, "choices": list(action.choices or ()), "required": action.required}
        | ({} if action.default in (None, False, [], argparse.SUPPRESS) else {"default": action.default})
        for action in actions
        for flag in action.option_strings
    }


def objects(model, rows):
    """One of each kind of object that the public names hand to a user."""
    seen = []

    class Watcher(LossTerm):
        def __call__(self, row):
            seen.append(row)
            return row.hidden.mean() * 0

    config = TrainConfig(iters=1, report_rows=0, output_path="surface")
    trainer = Trainer(model, rows, config, val_data=rows[:2], loss_terms=[Watcher()])
    result, evaluation = trainer.train(), trainer.evaluate(max_tokens=1)
    return {
        "Trainer": trainer,
        "Model": trainer.model,
        "Batch": Collator(trainer.model)(rows),
        "Trainer.check()": trainer.check(),
        "Trainer.row()": trainer.row(0),
        "Trainer.train()": result,
        "Trainer.evaluate()": evaluation,
        "Trainer.evaluate().predictions": evaluation.predictions[0],
        "export_adapter()": export_adapter("surface", "peft", "surface-export"),
        "LossTerm's row": seen[0],
    }


def surface(model, rows):
    public = {name: getattr(mlx_vlmtrain, name) for name in mlx_vlmtrain.__all__}
    errors = {name: value for name, value in public.items() if name.endswith("Error")}
    called = {name: value for name, value in public.items() if name not in (*errors, *MADE_BY_THE_PRODUCT)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    return {
        "errors": {name: [base.__name__ for base in error.__mro__] for name, error in errors.items()},
        "calls": {name: parameters(value) for name, value in called.items()},
        "members": {name: members(value) for name, value in (classes | objects(model, rows)).items()},
        "flags": {command: flags(command) for command in COMMANDS},
    }
