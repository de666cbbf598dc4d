import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.ours import metrics, write_rows
from support.rows import picture, row

import mlx_vlmtrain
from mlx_vlmtrain import generate, lora
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.system import blas

ROWS = [row([picture(64, 64, seed), "Colour?"], answer) for seed, answer in enumerate(["red", "blue"])]
WITHOUT_ORACLES = (
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'peft', 'mlx_vlm', 'accelerate']));"
    "from mlx_vlmtrain.__main__ import main; sys.exit(main())"
)


@pytest.mark.slow
def test_train_then_generate_without_torch(tiny):
    def command(*words):
        done = subprocess.run([sys.executable, "-c", WITHOUT_ORACLES, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    flags = ["--data", write_rows(ROWS), "--iters", "40", "--learning-rate", "1e-2"]
    done = command("lora", "--model", str(tiny("qwen2_vl")), *flags)
    (folder,) = Path("runs").iterdir()
    assert done.stdout.startswith("Finished at update 40") and str(folder) in done.stdout
    assert all(word in done.stderr for word in ("40/40", "loss", "tokens/s", "GB"))
    answer = command("generate", "--adapter-path", str(folder), "--image", "rows-1-0.png", "--prompt", "Colour?")
    assert answer.stdout == "blue\n"


def test_flags_win_over_yaml_and_the_recorded_command_repeats_the_run(tiny, capsys):
    Path("run.yaml").write_text(
        f"model: {tiny('idefics3')}\ndataset: {write_rows(ROWS)}\nlearning-rate: 1e-3\niters: 9\nno_cache: true\n"
        "target_modules: [q_proj, v_proj]\noutput_path: run\n"
    )
    assert run_command(lora.command, ["-c", "run.yaml", "--epochs", "2"]) == 0
    assert [line["learning_rate"] for line in metrics("run")] == pytest.approx([1e-3, 1e-4])
    recorded = shlex.split(json.loads(Path("run/run.json").read_text())["command"])
    assert run_command(lora.command, recorded[3:]) == 0
    assert "already finished" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "yaml", "message"),
    [
        (["--batch-size", "0"], "", "--batch-size must be at least 1"),
        (["--learning-rate", "nan"], "", "--learning-rate must be a number"),
        (["--epochs", "1.5"], "", "--epochs must be a whole number"),
        (["--lr-schedule", "step"], "", "one of cosine, linear"),
        (["--columns", "image"], "", "role=column"),
        (["--model", "qwen"], "", "qwen2-vl"),
        ([], "", "Give --model"),
        ([], "epocs: 2", "Did you mean epochs?"),
        ([], "- a", "key: value"),
        ([], "a: [", "cannot be read as YAML"),
        ([], "format_version: 2", "Upgrade"),
    ],
)
def test_wrong_settings_exit_with_2(words, yaml, message, capsys):
    Path("run.yaml").write_text(yaml)
    assert run_command(lora.command, ["-c", "run.yaml", *words]) == 2
    assert message in capsys.readouterr().err


def test_generate_names_a_missing_image(tiny, capsys):
    assert run_command(generate.command, ["--model", str(tiny("llava")), "--prompt", "?", "--image", "no.png"]) == 2
    assert "no.png" in capsys.readouterr().err


def test_streaming_and_sampling(tiny):
    model = mlx_vlmtrain.load(tiny("qwen2_vl"))
    pieces = list(model.stream("Hello", max_tokens=20))
    assert len(pieces) > 5 and "".join(pieces) == model.generate("Hello", max_tokens=20)
    first, again, other = (model.generate("Hello", max_tokens=9, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_demo_says_so_and_shows_answers(tiny, capsys):
    assert run_command(lora.command, ["--model", str(tiny("idefics3")), "--iters", "1", "--max-image-tokens", "4"]) == 0
    printed = capsys.readouterr()
    assert all(word in printed.err for word in ("built-in demo", "1/1", "loss", "tokens/s", "GB"))
    assert "Finished at update 1" in printed.out
    assert printed.out.count("before:") == printed.out.count("after:") == 12 and "exact match" in printed.out


def test_a_missing_blas_gets_one_line_of_advice(monkeypatch):
    def missing(*_):
        raise OSError

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    monkeypatch.setattr(blas.ctypes, "CDLL", missing)
    assert blas._load_tuned_blas().endswith("apt install libopenblas0-pthread")


def test_the_public_names_exist():
    assert all(getattr(mlx_vlmtrain, name).__doc__ for name in mlx_vlmtrain.__all__)
