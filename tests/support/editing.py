"""These helpers change copies of checkpoints and adapters, and check the errors that follow."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_vlmtrain import InputError
from mlx_vlmtrain.spelling import respelled


def copied(folder, name="model"):
    return Path(shutil.copytree(folder, name)).resolve()


def edit_json(file, section=None, **changes):
    content = json.loads(Path(file).read_text())
    (content[section] if section else content).update(changes)
    Path(file).write_text(json.dumps(content))


def edit_tensors(file, change):
    """Rewrites a safetensors file with what `change` makes of its tensors."""
    tensors = mx.load(str(file))
    mx.eval(tensors)
    mx.save_safetensors(str(file), change(tensors), {"format": "pt"})


def assert_refused(action, *fragments):
    """Asserts that `action` raises an InputError that holds each fragment. A flag stands for its argument."""
    with pytest.raises(InputError) as caught:
        action()
    for fragment in fragments:
        assert respelled(str(fragment)) in str(caught.value)
