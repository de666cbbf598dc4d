"""A reward sees what its author expects, or the run says that it does not."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.ours import metrics, write_rows
from support.rewards import Listener, asked, job, scored, spread, train_on_rewards
from support.rows import picture, row

CHAT = [{"prompt": [{"role": "user", "content": "Colour?"}], "solution": "red"}]
FILES = {
    "ms-swift": "class Right:\n    def __call__(self, completions, solution, **columns):\n"
    "        return [float(text == wanted) for text, wanted in zip(completions, solution)]",
    "EasyR1": "def compute_score(reward_inputs, weight=0.1):\n"
    "    return [{'overall': float(own['response'] == own['ground_truth']), 'form': 1} for own in reward_inputs]",
    "verl": "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
    "    return float(solution_str == ground_truth)",
}


@pytest.mark.parametrize("trainer", FILES)
def test_another_trainers_reward_is_called_as_it_was_written(tiny, capsys, trainer):
    Path("checks.py").write_text(FILES[trainer])
    found = scored(job(tiny, CHAT, reward_functions_file="checks.py"), ["blue", "red"])
    assert [list(own.values()) for own in found] == [[0], [1]] and "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("group_size", [2, 8])
def test_a_reward_that_does_not_prefer_the_reference_is_named_before_the_weights_load(tiny, capsys, group_size):
    def wants_text(completions, solution):
        return [float(text == wanted) for text, wanted in zip(completions, solution)]

    job(tiny, CHAT, reward_functions=[wants_text], group_size=group_size)
    assert "`completions` are lists of messages" in capsys.readouterr().err
    job(tiny, [{"question": "Colour?", "solution": "red"}], reward_functions=[wants_text], group_size=group_size)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reference", "thinking", "opens"),
    [("<think>a</think>red", False, True), ("red", True, True), ("red", False, False)],
)
def test_a_completion_begins_with_the_tag_that_the_prompt_opened(tiny, reference, thinking, opens):
    listener, rows = Listener(), [{"question": "Colour?", "answer": reference}]
    train_on_rewards(tiny("qwen3_5"), rows, reward_functions=listener, iters=1, thinking=thinking)
    assert {text.startswith("<think>") for call in listener.calls for text in call["completions"]} == {opens}


def test_a_prompt_that_asks_for_reasoning_is_told_of_the_setting(tiny, capsys):
    job(tiny, [{"question": "Reason in <think> tags. Colour?", "answer": "red"}], "qwen3_5")
    assert "thinking" in capsys.readouterr().err


def test_a_reward_that_never_varies_is_named_while_another_does(tiny, capsys):
    def flat(completions):
        return [0] * len(completions)

    train_on_rewards(tiny("qwen2_vl"), asked(2), reward_functions=[flat, spread], iters=1)
    assert "The reward flat has not varied" in capsys.readouterr().err
    assert metrics("run")[0]["unvarying_rewards"] == ["flat"]
    assert "The reward flat has not varied" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_reward_on_the_command_line_may_import_torch(tiny):
    Path("checks.py").write_text(
        "import torch\ndef size(completions):\n    return torch.ones(len(completions)).tolist()"
    )
    words = ["--model", tiny("qwen2_vl"), "--data", write_rows([row([picture(56, 56), "Colour?"])])]
    words += ["--algorithm", "grpo", "--reward-functions-file", "checks.py"]
    done = subprocess.run([sys.executable, "-m", "mlx_vlmtrain.check", *words], capture_output=True, text=True)
    assert done.returncode == 0 and "size" in done.stdout, done.stderr
