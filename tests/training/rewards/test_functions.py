"""Built-in rewards, users' functions, and the rows that they are given."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support.manual import examples
from support.ours import adapter, metrics, write_rows
from support.rewards import SAMPLING, Listener, answers, asked, job, scored, spread, train_on_rewards
from support.rows import picture, row

from mlx_vlmtrain import InputError, TrainConfig, Trainer, TrainingError, evaluate, load, lora
from mlx_vlmtrain.api import trainer as trainer_module
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.evaluation.held_out import held_out
from mlx_vlmtrain.metrics.boxes import overlap


@pytest.mark.parametrize(
    ("references", "names"),
    [
        (["cat", "dog"] * 3, ["exact_match"]),
        (["12.50", "7.20"], ["exact_match", "anls"]),
        (['{"total": 1}'], ["exact_match", "field_accuracy", "json_valid"]),
    ],
)
def test_the_rewards_suit_the_answers(tiny, references, names):
    rows = [row | {"answer": answer} for row, answer in zip(asked(len(references)), references)]
    assert list(job(tiny, rows).rollouts.reward.description()) == names


def test_text_and_json_are_scored_as_evaluate_scores_them(tiny):
    Path("schema.json").write_text(json.dumps({"type": "object", "required": ["a", "b"]}))
    rows = [*asked(1, answer="total"), *asked(1, answer='{"a": 1, "b": 2}')]
    mixed = job(tiny, rows, reward_schema="schema.json")
    assert scored(mixed, ["total", "<think>hm</think> totals", "", '{"a": 1}']) == [
        {"exact_match": 1, "anls": 1, "json_schema": 0},
        {"exact_match": 0, "anls": pytest.approx(5 / 6), "json_schema": 0},
        *[{"exact_match": 0, "anls": 0, "json_schema": 0}]
        * 2,  # json_valid, which was not asked for, leaves text alone
    ]
    found = scored(mixed, ['```json\n{"b": 2, "a": 1}\n```', '{"a": 1}', '{"a": 1, "b": 2, "c": 3}', '{"a"'], row=1)
    names = ("exact_match", "field_accuracy", "json_valid", "json_schema")
    assert [[own[name] for name in names] for own in found] == [[1, 1, 1, 1], [0, 0.5, 1, 0], [0, 1, 1, 1], [0] * 4]


def test_boxes_pay_for_overlap_and_lose_for_extras(tiny):
    rows = [{"image": picture(100, 100), "boxes": [[0, 0, 50, 50]], "labels": ["cat"]}]
    boxes = job(tiny, rows, box_format="xyxy")
    right = boxes.splits.train[0].conversation.turns[-1].text
    texts = [right, right.replace("500,500", "500,250"), right + right, right.replace("cat", "dog"), ""]
    assert [own["box_overlap"] for own in scored(boxes, texts)] == pytest.approx([1, 0.5, 2 / 3, 0, 0], abs=1e-2)


@pytest.mark.parametrize(
    ("family", "reference", "rewards"),
    [
        ("qwen2_vl", "red", {"red": 1, "<think>a</think> red": 1, "<think>red": 0, "<think>a</think>red<think>": 0}),
        ("qwen3_5", "<think>a</think>red", {"<think>\nred": 0, "<think>\na</think>red": 1}),
        ("mistral3", "red", {"[THINK]a[/THINK]red": 1, "[THINK]red": 0}),
        ("gemma4", "red", {"red": 1, "<|channel>thought\na<channel|>red": 1, "<|channel>red": 0}),
    ],
)
def test_reasoning_that_is_never_closed_is_no_answer(tiny, family, reference, rewards):
    own = job(tiny, [{"question": "Colour?", "answer": reference}], family, reward_functions="anls")
    assert scored(own, list(rewards)) == [{"anls": value} for value in rewards.values()]
    assert answers(own, list(rewards)).replies == ["red" * value for value in rewards.values()]


def test_an_empty_picture_pays_only_for_saying_so(tiny):
    rows = [{"image": picture(56, 56), "boxes": [[0, 0, 9, 9]] * n, "labels": ["cat"] * n} for n in (0, 1)]
    own = job(tiny, rows, box_format="xyxy")
    empty, box = (example.conversation for example in own.splits.train)
    texts = [empty.turns[-1].text, "no objects found", "```json\n[]\n```", "qwerty", "", box.turns[-1].text]
    assert [found["box_overlap"] for found in scored(own, texts)] == [1, 1, 1, 0, 0, 0]
    assert overlap([], empty.annotation) == 1


def test_a_stray_column_is_a_reference_only_for_rewards_that_need_one(tiny):
    Path("schema.json").write_text('{"type": "object", "required": ["a"]}')
    rows = asked(1, shop="north")
    assert scored(job(tiny, rows), ["north"]) == [{"exact_match": 1, "anls": 1}]
    own = job(tiny, rows, reward_schema="schema.json")
    assert scored(own, ['{"a": 1}', "{}", "north"]) == [{"json_schema": value} for value in (1, 0, 0)]
    named = job(tiny, asked(1, answer="north"), reward_functions="json_valid")
    assert scored(named, ["{}", "north"]) == [{"json_valid": 1}, {"json_valid": 0}]


def test_a_schemas_references_are_followed_before_training(tiny):
    def with_ref(ref):
        schema = {"properties": {"a": {"$ref": ref}}, "$defs": {"sum": {"type": "number"}}}
        Path("schema.json").write_text(json.dumps(schema))
        return job(tiny, asked(1), reward_schema="schema.json")

    assert scored(with_ref("#/$defs/sum"), ['{"a": 1}', '{"a": "1"}']) == [{"json_schema": 1}, {"json_schema": 0}]
    with pytest.raises(InputError, match=r"'#/\$defs/total', which leads to no schema"):
        with_ref("#/$defs/total")


def test_functions_that_share_a_name_are_recorded_apart(tiny):
    def anls(completions):
        return [2] * len(completions)

    functions = [lambda completions: [0] * len(completions), lambda completions: [1] * len(completions), anls]
    config = {"algorithm": "grpo", "val_fraction": 0, "reward_functions": functions}
    trainer = Trainer(tiny("qwen2_vl"), asked(1), config)
    assert scored(trainer._run, ["red"]) == [{"<lambda>": 0, "<lambda>_2": 1, "anls_3": 2}]
    assert trainer._run.record.config["reward_functions"] == ("<lambda>", "<lambda>_2", "anls_3")


def test_each_file_has_its_own_neighbours_as_they_are_now(tiny):
    def paying(folder, amount):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "rates.py").write_text(f"AMOUNT = {amount}")
        code = "import rates\ndef pay(completions):\n    from rates import AMOUNT\n"
        Path(folder, "checks.py").write_text(code + "    return [10 * rates.AMOUNT + AMOUNT] * len(completions)")
        return job(tiny, asked(1), reward_functions_file=f"{folder}/checks.py")

    jobs = [paying("one", 1), paying("two", 2), paying("one", 3)]
    assert [scored(own, ["red"]) for own in jobs] == [[{"pay": 11}], [{"pay": 22}], [{"pay": 33}]]
    assert "rates" not in sys.modules


def test_a_files_partial_and_imported_functions_are_rewards(tiny):
    Path("common.py").write_text("def length(completions, scale=1):\n    return [scale * len(c) for c in completions]")
    code = "from functools import partial\nfrom math import log\nfrom common import length, length as _hidden\n"
    Path("checks.py").write_text(code + "doubled = partial(length, scale=2)")
    assert scored(job(tiny, asked(1), reward_functions_file="checks.py"), ["red"]) == [{"length": 3, "doubled": 6}]


def test_a_function_gets_what_trl_gives(tiny):
    listener = Listener()
    rows = [
        {"image": picture(56, 56), "problem": "Total?", "solution": 12, "notes": ["long"] * 999},
        {"prompt": [{"role": "user", "content": "Hello?"}], "shop": "a"},
    ]
    train_on_rewards(tiny("qwen2_vl"), rows, reward_functions=listener, iters=1, group_size=2)
    plain, chat = sorted(listener.calls, key=lambda call: call["shop"] == ["a"] * 2)
    assert (plain["prompts"], plain["solution"], plain["answer"]) == (["Total?"] * 2, [12] * 2, ["12"] * 2)
    assert (plain["notes"], plain["shop"]) == ([["long"] * 999] * 2, [None] * 2)
    assert all(isinstance(text, str) for text in plain["completions"]) and plain["trainer_state"].max_steps == 1
    assert (chat["prompts"], chat["answer"]) == ([[{"role": "user", "content": "Hello?"}]] * 2, [None] * 2)
    assert [[turn["role"] for turn in turns] for turns in chat["completions"]] == [["assistant"]] * 2


def test_rewards_are_weighted_and_may_be_async_or_none(tiny):
    async def later(completions):
        return np.arange(len(completions))

    def sometimes(completions):
        return [None, True, None, False][: len(completions)]

    train_on_rewards(
        tiny("qwen2_vl"), asked(1), reward_functions=[later, sometimes], reward_weights="[0.5, 2]", iters=1
    )
    (line,) = metrics("run")
    assert (line["reward"], line["rewards/later"], line["rewards/sometimes"]) == ((0.5 * 6 + 2) / 4, 1.5, 0.5)


@pytest.mark.parametrize(
    ("rows", "questions"),
    [
        ([row([picture(56, 56), "One?"], "1", "Two?", "2")], [("One?", "1"), ("Two?", "2")]),
        ([row("One?", "1", "Two?")], [("Two?", None)]),
        ([row("One?", "1", "Two?") | {"solution": "2"}], [("Two?", "2")]),
        ([{"prompt": row("One?", "1", "Two?")["messages"], "answer": "2"}], [("Two?", "2")]),
        ([{"prompt": "One?", "chosen": "1", "rejected": "2"}], [("One?", "1")]),
        ([{"question": "One?", "answer": ""}, {"question": "Two?", "answer": "?"}], [("One?", None), ("Two?", "?")]),
        ([{"question": "One?", "choices": ["x", "y"], "answer": 0}], [("One?\nA. x\nB. y", "A")]),
    ],
)
def test_any_row_that_has_a_prompt_is_asked(tiny, rows, questions):
    found = [example.conversation for example in job(tiny, rows, reward_functions=spread).splits.train]
    assert [(own.turns[-2].text, own.turns[-1].text if own.is_answered else None) for own in found] == questions


def test_a_folder_of_pictures_with_no_answers_trains_from_a_file_of_functions(tiny, capsys):
    Path("photos").mkdir()
    for seed in range(4):
        picture(56, 56, seed).save(f"photos/{seed}.png")
    Path("limits.py").write_text("MOST = 9\n")
    code = "from limits import MOST\r\ndef short(completions):\r\n    return [len(c) < MOST for c in completions]  # é"
    Path("checks.py").write_text(code, encoding="utf-8-sig")
    words = ["--model", str(tiny("qwen2_vl")), "--data", "photos", "--prompt", "What?", "--algorithm", "grpo"]
    words += ["--max-completion-length", "4", "--val-fraction", "0.25", "--output-path", "run", "--iters", "1"]
    assert run_command(lora.command, words) == 2 and "has no answer to score against" in capsys.readouterr().err
    assert run_command(lora.command, [*words, "--reward-functions-file", "checks.py"]) == 0
    assert "rewards/short" in metrics("run")[0] and "Warning" not in capsys.readouterr().err.replace("Warning: In", "")
    assert run_command(evaluate.command, ["--adapter-path", "run"]) == 2
    assert "no answers to score against" in capsys.readouterr().err


def test_a_run_is_evaluated_on_the_rows_that_it_held_out(tiny):
    rows = [row([picture(56, 56, seed), "Colour?"], "red") | {"context": "x"} for seed in range(4)]
    held = train_on_rewards(tiny("qwen2_vl"), write_rows(rows), val_fraction=0.5, iters=1).check().validation_rows
    model = load(adapter_path="run")
    assert len(model.evaluate(max_tokens=1).predictions) == held > 0
    other = write_rows([row([picture(56, 56, 9), "Colour?"]) | {"solution": "blue"}], "other.jsonl")
    assert [own.references for own in model.evaluate(other, max_tokens=1).predictions] == [("blue",)]
    pairs = [{"prompt": "Colour?", "chosen": "red", "rejected": "blue"}]
    (pair,) = held_out(loaded_of(model).spec, pairs, {"algorithm": "dpo"}).examples
    assert pair.conversation.turns[-1].text == "red"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: [int(text) for text in completions], r"failed on row 1, .* ValueError.*test_functions"),
        (lambda completions: 1.0, r"returned 1.0 for the 2 answers to row 1"),
        (lambda completions: [1.0], r"returned \[1.0\] for the 2"),
        (lambda completions: ["1", "0"], r"returned \['1', '0'\]"),
        (lambda completions: [float("nan"), 1], r"returned \[nan, 1\]"),
        (lambda completions: None, r"returned None"),
        (lambda completions, totl: totl, r"cannot be called .*'totl'.* It can take .*'total'.* add a column"),
    ],
)
def test_a_faulty_function_is_named_before_the_weights_load(tiny, monkeypatch, function, message):
    monkeypatch.delattr(trainer_module, "load_model")
    with pytest.raises(InputError, match=f"The reward <lambda> {message}"):
        job(tiny, asked(2, total=3), reward_functions=[function], group_size=2)


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("def f(:", {}, "cannot be run: SyntaxError"),
        ("def f(text): ...", {}, "defines no function that takes `completions`"),
        ("def near(completions): ...", {"reward_functions": "naer"}, "'naer', which is unknown. Did you mean near"),
        (None, {"reward_functions": "anls", "reward_weights": [1, 2]}, "has 2 numbers, and the rewards are anls"),
        (None, {"reward_functions": "box_overlap"}, "row 1 has an answer that box_overlap cannot score"),
        (None, {"reward_functions": "json_schema"}, "Give its file as reward_schema"),
        (None, {"reward_functions": ["anls", "anls"]}, "has anls twice. Name it once"),
        (None, {"reward_functions": ["anls", "exact_match"], "reward_weights": [0, 0]}, "are all 0"),
        ("def json_schema(completions): ...", {"reward_schema": "schema.json"}, "has its own json_schema"),
        (None, {"reward_functions_file": "absent.py"}, "absent.py is not a Python file"),
    ],
)
def test_rewards_that_cannot_be_used_are_refused(tiny, code, settings, message):
    Path("schema.json").write_text('{"type": "object"}')
    if code:
        Path("checks.py").write_text(code)
    with pytest.raises(InputError, match=message):
        job(tiny, asked(2, answer="red"), **{"reward_functions_file": "checks.py" if code else None, **settings})


def test_a_run_goes_on_once_its_function_is_corrected(tiny, on_cpu):
    def checker(is_broken):
        def check(trainer_state, number, **given):
            if is_broken and trainer_state.global_step == 2 and number[0] == 1:
                raise KeyError("total")
            return spread(**given)

        return check

    rows, settings = [row | {"number": n} for n, row in enumerate(asked(2))], {"iters": 4, "batch_size": 2}
    train_on_rewards(tiny("qwen2_vl"), rows, reward_functions=checker(False), output_path="whole", **settings)
    with pytest.raises(TrainingError, match=r"The reward check failed on row 2, .*KeyError.* continues the run"):
        train_on_rewards(tiny("qwen2_vl"), rows, reward_functions=checker(True), **settings)
    assert Path("run/checkpoints/step-000002").exists()
    train_on_rewards(tiny("qwen2_vl"), rows, reward_functions=checker(False), **settings)
    assert all((adapter("run")[name] == tensor).all() for name, tensor in adapter("whole").items())
    with pytest.raises(InputError, match="differs from this one in the rewards"):
        train_on_rewards(tiny("qwen2_vl"), rows, reward_functions=checker(False), reward_weights=[2], **settings)


def test_the_manuals_function_scores(tiny):
    Path("rewards.py").write_text(examples("rewards.md")[0])
    own = job(tiny, asked(1, total="12.50"), reward_functions_file="rewards.py")
    assert scored(own, ["It is 12.5.", "13", "none"]) == [{"right_total": value} for value in (1, 0, 0)]
    assert TrainConfig(**SAMPLING, reward_weights=[1, "2"]).reward_weights == (1, 2)
