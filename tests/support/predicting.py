"""What the tests of `predict` share."""

import csv
import json
from pathlib import Path

from mlx_vlmtrain.inference.generator import Answer, Generator
from support.rows import picture

ASK = {"prompt": "Colour?", "max_tokens": 4}


def pictures(count, folder="pictures"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"{number:04}.png").absolute() for number in range(count)]
    for number, path in enumerate(paths):
        picture(56 + 28 * (number % 3), 56, number).save(path)
    return list(map(str, paths))


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def table(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def scripted(monkeypatch, texts):
    """The model answers with these, and they end in the opposite order. Returns the places that it was asked about."""
    texts, asked = iter(texts), []

    def answers(self, engine, questions, on_token):
        asked.extend(str(question.where) for question in questions)
        for index, text in reversed(list(zip(range(len(questions)), texts))):
            on_token(True)
            yield index, Answer(text, 0.5)

    monkeypatch.setattr(Generator, "answers", answers)
    return asked
