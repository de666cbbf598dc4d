"""Top-p, top-k, min-p and the repetition penalty, in the sampler, `generate` and `predict`."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from support.filters import penalized, support
from support.predicting import ASK, lines, pictures
from support.rows import picture, row

from mlx_vlmtrain import InputError, generate, load, predict
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.inference.decoding import Decoding
from mlx_vlmtrain.inference.sampler import SamplingParams, sample_tokens
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.kernels.filters import Filters, recent_tokens
from mlx_vlmtrain.predicting import predictors
from mlx_vlmtrain.preprocessing.prepare import prepare_all

DRAWN = {"temperature": 1.5, "seed": 3, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny("qwen2_vl"))


@pytest.mark.parametrize(
    "given",
    [{"top_p": 0.7}, {"top_k": 5}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.8, "min_p": 0.2}, {"top_k": 10**6}],
)
def test_the_support_and_the_frequencies_are_those_of_transformers(given):
    random, draws, earlier = np.random.default_rng(0), 4000, [3, 3, 7, *range(10, 28), 27]
    logits, allowed = random.normal(0, 2, 43).astype(np.float32), random.random(43) > 0.2
    scores = (penalized(torch.tensor(logits), earlier, 1.5) / 1.7).masked_fill(~torch.tensor(allowed), -torch.inf)
    (kept,) = support(scores[None], **given)
    chances = scores.masked_fill(~kept, -torch.inf).softmax(-1).numpy()

    recent = recent_tokens(np.array([*earlier, 0]))[-1]
    rows, recent = (mx.array(np.tile(values, (draws, 1))) for values in (logits, recent))
    keys, filters = mx.random.split(mx.random.key(0), draws), Filters(**given, repetition_penalty=1.5)
    output = sample_tokens(rows, keys, 1.7, mx.array(allowed), filters, recent)
    counts = np.bincount(np.array(output.tokens), minlength=43)
    assert (np.array(output.support) == kept.numpy()).all()
    assert (abs(counts - draws * chances) <= 4 * np.sqrt(draws * chances)).all()
    plain = torch.tensor(np.where(allowed, logits, -np.inf)).log_softmax(-1).numpy()
    np.testing.assert_allclose(output.log_probabilities, plain[np.array(output.tokens)], atol=1e-5)


@pytest.mark.parametrize("given", [{"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1.0}])
def test_the_narrowest_filters_leave_the_likeliest_and_the_global_seed(given):
    mx.random.seed(0)
    expected = mx.random.uniform().item()
    mx.random.seed(0)
    assert np.isfinite(Filters(**given).truncated(mx.array([[1.0, 300, 200]]))).tolist() == [[False, True, False]]
    assert mx.random.uniform().item() == expected


@pytest.mark.usefixtures("branches")
def test_the_penalty_covers_each_answers_own_latest_tokens_whoever_shares_the_batch(model):
    engine, builder = loaded_of(model).engine.for_inference(), loaded_of(model).spec.example_builder
    examples = prepare_all(read([row([picture(56, 56, n), "Colour?"], "?") for n in range(3)]), builder, None).examples
    prompts = [builder.prompt(example.conversation.turns[:-1], example.images) for example in examples]
    engine.stopping, params = engine.stopping._replace(stop_ids=frozenset()), SamplingParams(26)
    params = params._replace(filters=Filters(repetition_penalty=3))
    params = params._replace(allowed=builder.renderer.sampled_tokens(builder.capacity.vocabulary))
    whole = [done.tokens for done in sorted(engine.complete(prompts, params))]
    for prompt, example, tokens in zip(prompts, examples, whole):
        logits = torch.tensor(np.array(engine.logits(replace(example, sequences=(prompt.continued(tokens),)))))
        logits[:, ~params.allowed] = -torch.inf
        assert tokens == [penalized(own, tokens[:place], 3).argmax() for place, own in enumerate(logits)]
        assert tokens != logits.argmax(-1).tolist()

    stop = whole[0][2]  # so that the third answer takes the place of the first
    engine.stopping = engine.stopping._replace(stop_ids=frozenset({stop}))
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    assert [done.tokens for done in sorted(engine.complete(prompts, params._replace(max_num_seqs=2)))] == expected


def test_filters_choose_among_what_a_schema_allows(model):
    schema = {"type": "object", "properties": {"a": {"enum": ["red", "blue"]}}, "required": ["a"]}
    asked = {"json_schema": schema | {"additionalProperties": False}, "max_tokens": 200}
    assert model.generate("Colour?", **asked, temperature=5, top_k=1) == model.generate("Colour?", **asked)
    assert json.loads(model.generate("Colour?", **asked, **DRAWN))["a"] in ("red", "blue")


def test_filters_take_each_choice_whole(model):
    chances, decoding = np.array([0.1, 0.5, 0.1, 0.3]), Decoding.of(1, 0, top_p=0.7)
    counts = Counter(decoding.choice(chances, seed) for seed in range(400))
    assert set(counts) == {1, 3} and counts[1] / 400 == pytest.approx(5 / 8, abs=0.07)
    pictures(6)
    asked = {"prompt": "Colour?", "choices": ["red", "blue"]}
    greedy, narrow, free = (
        model.predict("pictures", **asked, **how) for how in ({}, {"temperature": 99, "top_k": 1}, {"temperature": 99})
    )
    assert narrow == greedy != free
    for best, drawn in zip(greedy, free):
        expected = best["confidence"] if best["answer"] == drawn["answer"] else 1 - best["confidence"]
        assert drawn["confidence"] == pytest.approx(expected, abs=1e-5)


def test_a_drawn_prediction_depends_on_its_seed_and_its_question_alone(model, monkeypatch):
    def answers(data, *output, **changed):
        return [result["answer"] for result in model.predict(data, *output, **ASK, **DRAWN | changed)]

    paths = pictures(5)
    whole = answers(paths)
    assert len(set(whole)) == 5 and not set(whole) & set(answers(paths, seed=4))
    monkeypatch.setattr(predictors, "FIRST_CHUNK_ROWS", 2)
    assert answers(paths[:0:-1]) == whole[:0:-1]
    begun = model.iter_predict(paths, "a.jsonl", **ASK, **DRAWN)
    next(begun), begun.close()
    assert len(lines("a.jsonl")) == 1 and answers(paths, "a.jsonl") == whole
    for name, value in (("seed", 4), ("temperature", 1), ("top_k", 0), ("repetition_penalty", 1)):
        with pytest.raises(InputError, match=f"begun with another {name}"):
            answers(paths, "a.jsonl", **{name: value})


def test_a_journal_that_records_no_sampling_is_of_greedy_answers(model):
    paths = pictures(2)
    model.predict(paths[:1], "a.jsonl", **ASK)
    (journal,) = Path().glob(".*journal")
    settings = next(value for key, value in map(json.loads, journal.read_text().split("\n")[1:]) if key == "settings")
    older = {name: value for name, value in settings.items() if name not in Decoding().by_flag()}
    journal.write_text(f"{journal.read_text()}\n{json.dumps(['settings', older])}")
    with pytest.raises(InputError, match="begun with another temperature"):
        model.predict(paths, "a.jsonl", **ASK, temperature=1)
    assert len(model.predict(paths, "a.jsonl", **ASK, seed=5)) == 2


def test_the_commands_give_what_the_library_does(tiny, model, capsys):
    (path,), flags = pictures(1), [f"--{name.replace('_', '-')}={value}" for name, value in (ASK | DRAWN).items()]
    flags += ["--model", str(tiny("qwen2_vl"))]
    assert run_command(generate.command, [*flags, "--image", path]) == 0
    assert capsys.readouterr().out == model.generate(images=path, **ASK, **DRAWN) + "\n"
    assert run_command(predict.command, [*flags, "--data", path]) == 0
    assert json.loads(capsys.readouterr().out) == model.predict([path], **ASK, **DRAWN)[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"top_p": 0.9}, "top_p narrows a random draw.*temperature=0.7"),
        ({"top_k": 5}, "top_k narrows"),
        ({"min_p": 0.1}, "min_p narrows"),
        ({"temperature": 1, "top_p": 0}, "top_p must be above 0"),
        ({"temperature": 1, "top_p": 90}, "top_p must be at most 1"),
        ({"temperature": 1, "top_k": -1}, "top_k must be at least 0"),
        ({"temperature": 1, "top_k": 0.5}, "top_k must be a whole number"),
        ({"temperature": 1, "min_p": float("nan")}, "min_p must be a number"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"temperature": 1, "seed": 2**64}, "seed must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ({"repetition_penalty": 1.1, "choices": ["a", "b"]}, "repetition_penalty acts token by token"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(model, monkeypatch, given, message):
    lazy = type(model)(loaded_of(model).spec)
    monkeypatch.setattr("mlx_vlmtrain.api.model.load_model", None)
    for ask in (lambda: lazy.generate("Colour?", **given), lambda: lazy.predict([{"question": "Colour?"}], **given)):
        with pytest.raises(InputError, match=message):
            ask()


def test_the_filters_load_without_torch_and_leave_the_limit_on_open_files():
    program = (
        "import resource as r, sys; r.setrlimit(r.RLIMIT_NOFILE, (200, 256)); import mlx_vlmtrain.kernels.filters; "
        "print(r.getrlimit(r.RLIMIT_NOFILE), {'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(200, 256) set()\n"
