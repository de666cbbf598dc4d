"""An objective is one file, and can make any loss of the logits."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.manual import examples
from support.ours import losses, metrics
from support.rewards import asked, spread, train_on_rewards
from support.rows import picture, ragged_rows, row

import mlx_vlmtrain
from mlx_vlmtrain import Collator, InputError, Trainer, load, objectives
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.config import ALGORITHMS
from mlx_vlmtrain.kernels import cross_entropy
from mlx_vlmtrain.objectives.grpo import GRPOLoss
from mlx_vlmtrain.objectives.sft import SFTLoss

(SMOOTHED,) = examples("objectives.md", "py")
PACKAGE = Path(mlx_vlmtrain.__file__).parent


def test_one_new_file_is_an_algorithm_of_the_command(tiny):
    shutil.copytree(PACKAGE, "mlx_vlmtrain")
    Path("mlx_vlmtrain/objectives/smoothed.py").write_text(SMOOTHED)
    Path("mlx_vlmtrain/objectives/_helpers.py").touch()
    picture(56, 56).save("a.png")
    Path("rows.csv").write_text("image,question,answer\na.png,Colour?,red\n")
    flags = ["--model", tiny("qwen2_vl"), "--data", "rows.csv", "--iters", 2, "--output-path", "run"]
    command = [sys.executable, "-m", "mlx_vlmtrain.lora", *map(str, flags), "--algorithm", "smoothed", "--beta", "0.5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    first, second = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert first["learning_rate"] == 0.003 and second["loss"] < first["loss"] != first["nll"]


@pytest.mark.parametrize("targets", [(), ("q_proj", "lm_head")], ids=["frozen head", "trained head"])
def test_logits_in_chunks_give_the_value_and_gradient_of_whole_logits(tiny, monkeypatch, targets):
    monkeypatch.setattr(cross_entropy, "CHUNK_TOKENS", 3)
    model = load(tiny("idefics3"))
    model.add_adapters({"target_modules": targets})
    engine, batch = loaded_of(model).engine, Collator(model)(ragged_rows()[:3])
    vocabulary, sizes = model.network.decoder.embed_tokens.outputs, []
    teacher = mx.softmax(mx.random.normal((len(batch.labels), vocabulary), key=mx.random.key(0)), axis=-1)
    weights = mx.arange(len(batch.labels)) / 10

    def soft_cross_entropy(logits, wanted):
        sizes.append(len(logits))
        return -(wanted * nn.log_softmax(logits)).sum(axis=-1)

    def chunked():
        return engine.forward(batch).map_logits(soft_cross_entropy, teacher) @ weights

    def whole():
        return soft_cross_entropy(model.network.head(model.network(batch)), teacher) @ weights

    found = tree_flatten(nn.value_and_grad(model.network, chunked)())
    assert max(sizes) == 3 < len(batch.labels)
    for (name, value), (_, expected) in zip(
        found, tree_flatten(nn.value_and_grad(model.network, whole)()), strict=True
    ):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-4, err_msg=name)


def test_declared_columns_are_kept_whole_and_tell_runs_apart(tiny, monkeypatch, capsys):
    class Weighted(SFTLoss):
        fields = ("teacher",)

        def sums(self, datums, output):
            (datum,) = datums
            return [output.losses.sum() * sum(datum.example.conversation.fields["teacher"])]

    def trainer(last):
        rows = [row("How many?", "three") | {"teacher": np.append(np.zeros(2000), last)}]
        return Trainer(tiny("qwen2_vl"), rows, {"iters": 1, "output_path": "run"})

    monkeypatch.setitem(objectives.OBJECTIVES, "sft", Weighted)
    trainer(3).train()
    plain = losses(load(tiny("qwen2_vl")), [row("How many?", "three")]).mean()
    assert metrics("run")[0]["loss"] == pytest.approx(3 * plain, rel=1e-5)
    assert "Not used" not in capsys.readouterr().err
    with pytest.raises(InputError, match="training data"):
        trainer(2).train()


def test_rows_that_are_not_pairs_get_their_own_reference(tiny, monkeypatch):
    seen = []

    class Anchored(SFTLoss):
        needs_reference = True

        def sums(self, datums, output):
            seen.extend(datum.ref_logprobs.tolist() for datum in datums)
            return super().sums(datums, output)

    monkeypatch.setitem(objectives.OBJECTIVES, "sft", Anchored)
    rows, model = ragged_rows()[:3], load(tiny("qwen2_vl"))
    Trainer(tiny("qwen2_vl"), rows, {"iters": 1}).train()
    np.testing.assert_allclose(sorted(seen), sorted([-losses(model, [own]).sum()] for own in rows), rtol=1e-5)


def test_an_objective_chooses_what_rollouts_are_divided_by(tiny, monkeypatch):
    class Halved(GRPOLoss):
        def count_rollouts(self, lengths):
            return 2 * sum(lengths)

    for name, objective in {"plain": GRPOLoss, "halved": Halved}.items():
        monkeypatch.setitem(objectives.OBJECTIVES, "grpo", objective)
        train_on_rewards(tiny("qwen2_vl"), asked(2), reward_functions=[spread], iters=1, output_path=name)
    (plain,), (halved,) = metrics("plain"), metrics("halved")
    assert halved["grad_norm"] == pytest.approx(plain["grad_norm"] / 2) and plain["grad_norm"] > 0


def test_no_other_code_tests_an_algorithms_name():
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "migrations.py"}:  # whose algorithms are those of the past
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Compare) and "algorithm" in ast.unparse(node):
                named = {item.value for item in ast.walk(node) if isinstance(item, ast.Constant)}
                assert named.isdisjoint(ALGORITHMS), f"{file}:{node.lineno}"
