"""These helpers build examples and check rows without loading weights."""

import json
import shutil
from functools import cache
from pathlib import Path

from mlx_vlmtrain import check, cli
from mlx_vlmtrain.ingest import ReadOptions, read
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained
from mlx_vlmtrain.preprocessing.prepare import prepare

pretrained = cache(Pretrained)


def prepared(folder, data, length=4096, image_tokens=1280, **options):
    return prepare(read(data, ReadOptions(**options)), pretrained(folder).example_builder(length, image_tokens), None)


def examples(folder, data, **options):
    result = prepared(folder, data, **options)
    assert not result.bad
    return result.examples


def example(folder, row, **options):
    (only,) = examples(folder, [row], **options)
    return only


def decode(folder, ids):
    return pretrained(folder).tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)


def targets(folder, item):
    """Returns the text of each unbroken run of targets."""
    runs = []
    for sequence in item.sequences:
        tokens, is_target, _ = sequence.expand()
        edges = [i for i in range(1, len(tokens)) if is_target[i] != is_target[i - 1]] + [len(tokens)]
        runs += [decode(folder, tokens[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return runs


def altered(folder, template=None, **image_settings):
    """Copies a checkpoint without its weights into the test's folder, with another template or image settings."""
    copy = Path.cwd() / f"model-{len(list(Path.cwd().glob('model-*')))}"
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    copy.chmod(0o755)
    if template is not None:
        (copy / "chat_template.jinja").write_text(template)
    file = copy / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | image_settings))
    return copy


def run(folder, data, *flags, command=check.command):
    return cli.run_command(command, [str(item) for item in ("--model", folder, "--data", data, *flags)])


def summary(capsys, folder, data, *flags):
    assert run(folder, data, "--json", *flags) == 0
    return json.loads(capsys.readouterr().out)


def training_rows(trainer):
    """Returns the text of each row that a trainer trains on, with its targets in double brackets."""
    return [str(trainer.row(index)) for index in range(trainer.check().rows)]
