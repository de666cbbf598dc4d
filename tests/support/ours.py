"""Short ways into the product for tests."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_vlmtrain import Collator, TrainConfig, Trainer, load
from mlx_vlmtrain.adapters.tuning import set_tensors, trained_tensors
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.preprocessing.prepare import prepare_all


def tuned(folder, seed=0, **settings):
    """A model whose trainable tensors have been moved, since a zero B would hide most faults."""
    loading = {name: settings.pop(name, None) for name in ("quantization_bits", "max_image_tokens", "dtype")}
    model = load(folder, **loading)
    model.add_adapters(TrainConfig(**settings))
    random = np.random.default_rng(seed)
    moved = {
        name: tensor + mx.array(random.normal(0, 0.02, tensor.shape).astype(np.float32))
        for name, tensor in trained_tensors(model.network).items()
    }
    set_tensors(model.network, moved)
    return model


def losses(model, rows):
    return np.array(model.target_losses(Collator(model, cache=False)(rows)))


def loss_and_gradients(model, batch):
    loss, gradients = nn.value_and_grad(model.network, lambda: model.target_losses(batch).mean())()
    return loss.item(), {name: np.array(gradient) for name, gradient in tree_flatten(gradients)}


def train(folder, rows, callbacks=(), **settings):
    settings = {"val_fraction": None if "val_data" in settings else 0, "output_path": "run", **settings}
    settings.setdefault("report_rows", 0)
    val_data = settings.pop("val_data", None)
    trainer = Trainer(folder, rows, TrainConfig(**settings), val_data=val_data, callbacks=callbacks)
    trainer.train()
    return trainer


def metrics(folder, key="loss"):
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if key in line]


def adapter(folder):
    return {name: np.array(tensor) for name, tensor in mx.load(f"{folder}/adapters.safetensors").items()}


def write_rows(rows, file="rows.jsonl"):
    """As JSONL, with the images in files beside it."""
    file = Path(file)
    with file.open("w") as stream:
        for number, row in enumerate(rows):
            names = [f"{file.stem}-{number}-{index}.png" for index in range(len(row["images"]))]
            for name, image in zip(names, row["images"]):
                image.save(file.parent / name)
            print(json.dumps({**row, "images": names}), file=stream)
    return str(file)


def assert_close(ours, theirs, tolerance=1e-4):
    """Each tensor to within `tolerance` of its own largest value, or of 1e-2 of the largest in any tensor."""
    assert ours.keys() == theirs.keys()
    largest = max(np.abs(value).max() for value in theirs.values())
    assert largest > 0
    for name, value in theirs.items():
        scale = max(np.abs(value).max(), largest / 100)
        np.testing.assert_allclose(ours[name], value, atol=tolerance * scale, rtol=0, err_msg=name)


def batch_of(model, rows, share):
    loaded = loaded_of(model)
    examples = prepare_all(read(rows), loaded.spec.example_builder, None).examples
    return loaded.engine.batch(loaded.engine.pack(examples, share))


def frozen_batch(model, rows):
    loaded = loaded_of(model)
    examples = prepare_all(read(rows), loaded.spec.example_builder, None).examples
    return loaded.engine.batch(loaded.engine.pack(examples, freeze_prefixes=True))


def complete(engine, prompts, params):
    """The tokens of each prompt's answer, without the stop token."""
    return [completion.text_tokens for completion in sorted(engine.complete(prompts, params))]


def log_probabilities(engine, examples):
    return np.concatenate(list(engine.log_probabilities([engine.pack(examples)])))
