"""The runs whose files are stored. Each starts in a folder that holds `model/` and `data/`."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlx_vlmtrain import Callback, LossTerm, TrainConfig, Trainer

COMMON = {"iters": 4, "batch_size": 2, "lora_rank": 2, "learning_rate": 0.01, "report_rows": 0, "cache_dir": "cache"}
COMMON |= {"target_modules": ("q_proj", "down_proj"), "steps_per_eval": 3}
CAPTIONS = {"columns": {"answer": "colour"}, "prompt": "What colour is this?", "system": "Answer in one word."}
RUNS = {
    "finished": ("data/captions.csv", {**CAPTIONS, "val_fraction": 0.3, "train_type": "dora"}),
    "sft": ("data/rows.jsonl", {"val_fraction": 0.2, "lora_dropout": 0.1}),
    "dpo": ("data/pairs.jsonl", {"val_fraction": 0.2, "algorithm": "dpo"}),
    "term": ("data/rows.jsonl", {"val_fraction": 0}),
}
PAUSED = ("sft", "dpo", "term")


class SizeHead(LossTerm):
    fields = ("size",)
    loss_weight = 0.5

    def build(self, width):
        self.size = nn.Linear(width, 1)

    def __call__(self, row):
        return mx.square(self.size(row.hidden[row.target_rows[0]]) - row.fields["size"]).sum()


def trainer(name, pause_after=None, **settings):
    class Pause(Callback):
        def on_update(self, metrics):
            if metrics["step"] == pause_after:
                made.stop()

    data, own = RUNS[name]
    terms = [SizeHead()] if name == "term" else []
    made = Trainer("model", data, TrainConfig(**COMMON | own | settings), callbacks=[Pause()], loss_terms=terms)
    return made


def losses(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {f"{name} {line['step']}": line[name] for line in lines for name in line if name.endswith("loss")}


def rows():
    lines = [json.loads(line) for line in Path("data/rows.jsonl").read_text().splitlines()]
    return [line | {"images": [f"data/{name}" for name in line["images"]]} for line in lines]
