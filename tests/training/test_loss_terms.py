import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.manual import examples, run_example
from support.oracle import Oracle
from support.ours import adapter, assert_close, metrics, train, write_rows
from support.rows import picture, ragged_rows, row

from mlx_vlmtrain import Callback, DataSource, InputError, LossTerm, TrainConfig, Trainer

(EXAMPLE,) = examples("objectives.md")
BoxHead, train_with_boxes = (run_example(EXAMPLE)[name] for name in ("BoxHead", "train_with_boxes"))
SETTINGS = {"val_fraction": 0, "learning_rate": 3e-3, "report_rows": 0}


def box_rows():
    """The first is the longest, so that of two ranks one gets it alone and the other only empty images."""
    found = row([picture(280, 280, 1), "Find it."], "a dog") | {"boxes": [[0.1, 0.2, 0.6, 0.9]]}
    return [found, *(row([picture(56, 56, seed), "Find it."], "no") | {"boxes": []} for seed in (2, 3))]


def weights(term):
    return {name: np.array(tensor) for name, tensor in tree_flatten(term.parameters())}


def saved(folder):
    return adapter(folder) | {name: np.array(tensor) for name, tensor in mx.load(f"{folder}/terms.safetensors").items()}


def test_the_manuals_box_head_learns_and_is_saved(tiny):
    settings = {"iters": 20, "output_path": "run", **SETTINGS}
    head = train_with_boxes(tiny("qwen2_vl"), box_rows(), **settings)
    first, *_, last = metrics("run")
    assert last["box_head_loss"] < first["box_head_loss"] / 5
    train(tiny("qwen2_vl"), box_rows(), iters=1, output_path="plain")
    assert first["loss"] == pytest.approx(metrics("plain")[0]["loss"] + 2 * first["box_head_loss"], abs=1e-5)
    np.testing.assert_array_equal(saved("run")["box_head.corners.weight"], head.corners.weight)
    np.testing.assert_equal(weights(train_with_boxes(tiny("qwen2_vl"), box_rows(), **settings)), weights(head))


def test_an_update_without_such_rows_adds_zero_and_a_resume_restores_the_head(tiny):
    class Pause(Callback):
        def on_update(self, metrics):
            trainer.stop()

    settings = {"batch_size": 1, "epochs": 2, **SETTINGS}
    train_with_boxes(tiny("qwen2_vl"), box_rows(), output_path="whole", **settings)
    assert sorted(line["box_head_loss"] > 0 for line in metrics("whole")) == [False] * 4 + [True] * 2
    config = TrainConfig(output_path="run", **settings)
    trainer = Trainer(tiny("qwen2_vl"), box_rows(), config, callbacks=[Pause()], loss_terms=[BoxHead()])
    for _ in range(4):
        trainer.train()
    train_with_boxes(tiny("qwen2_vl"), box_rows(), output_path="run", **settings)
    assert_close(saved("run"), saved("whole"))
    with pytest.raises(InputError, match="loss terms"):
        Trainer(tiny("qwen2_vl"), box_rows(), config).train()


def test_a_term_sees_what_transformers_computes(tiny):
    seen = {}

    class Watcher(LossTerm):
        def __call__(self, row):
            seen[row.fields["number"]] = row
            return mx.array(0.0)

    rows = [item | {"number": number} for number, item in enumerate(ragged_rows() * 2)]
    config = TrainConfig(iters=1, learning_rate=0, report_rows=0, include_trained=True)
    Trainer(tiny("qwen3_vl"), rows[:1], config, val_data=rows, loss_terms=[Watcher()]).train()
    oracle = Oracle(tiny("qwen3_vl"))
    for number in (0, 2, 7):
        ((inputs, first),), states = oracle.turns(rows[number]), seen[number]
        oracle._forget_positions()
        output = oracle.model.model(**inputs, output_hidden_states=True)
        np.testing.assert_allclose(states.hidden, output.last_hidden_state[0, :-1].detach(), atol=1e-4)
        entering = output.hidden_states[0][0, states.image_rows.tolist()].detach()
        np.testing.assert_allclose(np.array(states.image_features), entering, atol=1e-4)
        assert states.target_rows[0] == first - 1 and len(states.image_offsets) == len(rows[number]["images"]) + 1


@pytest.mark.slow
def test_two_ranks_end_with_the_weights_of_one(tiny):
    model, data, settings = str(tiny("qwen2_vl")), write_rows(box_rows()), {"iters": 3, **SETTINGS}
    train_with_boxes(model, data, output_path="one", **settings)
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    Path("hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    call = f"train_with_boxes({model!r}, {data!r}, output_path='two', rank_timeout=60, **{settings!r})"
    program = f"import sys; sys.modules['torch'] = None\n{EXAMPLE}\n{call}"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", program], env=os.environ | {"MLX_RANK": rank, "MLX_HOSTFILE": "hosts.json"}
        )
        for rank in "01"
    ]
    assert [rank.wait(200) for rank in ranks] == [0, 0]
    assert json.loads(Path("two/run.json").read_text())["ranks"] == 2
    assert_close(saved("two"), saved("one"), 1e-3)


def test_a_new_trainer_leaves_a_trained_head_alone_and_starts_from_a_saved_one(tiny):
    head = train_with_boxes(tiny("qwen2_vl"), box_rows(), iters=2, output_path="run", **SETTINGS)
    trained, fresh = weights(head), BoxHead()
    Trainer(tiny("qwen2_vl"), box_rows(), loss_terms=[head])
    assert Trainer(None, box_rows(), TrainConfig(adapter_path="run"), loss_terms=[fresh]).model
    np.testing.assert_equal([weights(head), weights(fresh)], [trained, trained])


def test_each_sources_validation_loss_has_the_term_at_its_own_mean(tiny):
    class Constant(LossTerm):
        def __call__(self, row):
            return mx.array(5.0)

    answers = {"short": "red", "long": "a cat, a dog, red and green, the left one"}
    data = [
        DataSource(
            [row("Colour?", answer)], name=name, val_data=write_rows([row(f"Is it {name}?", answer)], f"{name}.jsonl")
        )
        for name, answer in answers.items()
    ]
    for name, terms in {"plain": [], "with": [Constant()]}.items():
        Trainer(tiny("qwen2_vl"), data, {"iters": 1, "report_rows": 0, "output_path": name}, loss_terms=terms).train()
    (plain,), (with_term,) = metrics("plain", "val_loss"), metrics("with", "val_loss")
    for key in ("val_loss", "val_loss/short", "val_loss/long"):
        assert with_term[key] == pytest.approx(plain[key] + 5, abs=1e-4)
