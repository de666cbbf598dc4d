"""SIGKILL a run at seeded random moments, run the same command again, and compare with a run that was never killed.

It trains a tiny model on the CPU, with shuffling, dropout and validation on. Building that model needs the dev extra.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1] / "tests"
BUILD = """
import sys
from support.ours import write_rows
from support.rows import ragged_rows
from support.tiny import build
build("qwen2_vl", sys.argv[1] + "/model")
write_rows(ragged_rows(), sys.argv[1] + "/rows.jsonl")
"""
FLAGS = (
    "--batch-size 2 --epochs 3 --lora-dropout 0.2 --learning-rate 3e-2 --steps-per-save 2 --steps-per-eval 3 "
    "--keep-checkpoints 2 --output-path run --cache-dir cache"
)
# Where a kill lands: at a random time, or on a random one of the file operations whose path passes the test.
PLACES: dict[str, Callable[[str], bool] | None] = {
    "at a random time": None,
    "inside a checkpoint's save or removal": lambda path: path.startswith("run/checkpoints"),
    "inside a cache write": lambda path: path.startswith("cache/"),
    "inside a write of best/, the adapter or run.json": lambda path: (
        path.startswith("run/") and not path.startswith("run/checkpoints")
    ),
}
Kill = tuple[str, int, float]  # the place, which of its operations, and the share of the file that had been written


def train(folder: Path, flags: list[str], kill: Kill | None) -> None:
    """The child: the `lora` command, with its renames and removals watched."""
    os.chdir(folder)
    os.dup2(log := os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(log, 2)
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers spends seconds on importing it
    lora, cli, mx = map(import_module, ("mlx_vlmtrain.lora", "mlx_vlmtrain.cli", "mlx.core"))
    mx.set_default_device(mx.cpu)
    counts: Counter[str] = Counter()

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("os.rename", "os.remove") or not os.path.exists(path := os.path.relpath(arguments[0])):
            return
        for place, holds in PLACES.items():
            if holds and holds(path):
                if kill and kill[:2] == (place, counts[place]):
                    if event == "os.rename" and ".partial" in Path(path).name and os.path.isfile(path):
                        os.truncate(path, int(os.path.getsize(path) * kill[2]))  # as if the write had been cut short
                    os.kill(os.getpid(), signal.SIGKILL)
                counts[place] += 1

    sys.addaudithook(watch)
    code = cli.run_command(lora.command, flags)
    Path("seen.json").write_text(json.dumps({"operations": counts, "modules": list(sys.modules)}))
    os._exit(code)


def run(folder: Path, flags: list[str], kill: Kill | None = None, seconds: float = 300) -> int | None:
    folder.mkdir(exist_ok=True)
    # A fork skips the imports. It is safe because this process evaluates nothing, but macOS's frameworks forbid it.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    child = context.Process(target=train, args=(folder, flags, kill))
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode


def result(folder: Path) -> dict[str, Any]:
    """Every file of the run to the byte, less the clocks and ids that differ between any two runs."""
    run = folder / "run"
    found: dict[str, Any] = {str(file.relative_to(run)): file.is_dir() or file.read_bytes() for file in run.rglob("*")}
    lines = map(json.loads, found["metrics.jsonl"].splitlines())
    found["metrics.jsonl"] = [[line.get(key) for key in ("step", "loss", "grad_norm", "val_loss")] for line in lines]
    found["run.json"] = [json.loads(found["run.json"])[key] for key in ("status", "error", "progress")]
    found["report.html"] = found["report.html"].partition(b"<h2>Scores")[2].partition(b"<h2>Training")[0]
    return found


def trials(root: Path, flags: list[str], kills: int, seed: int) -> Counter[str]:
    def must_finish(folder: Path) -> None:
        if code := run(folder, flags):
            sys.exit(f"A run that was not killed exited with {code}:\n{(folder / 'log.txt').read_text()}")

    must_finish(root / "unbroken")
    expected, seen = result(root / "unbroken"), json.loads((root / "unbroken/seen.json").read_text())
    sys.modules["torch"] = None  # type: ignore[assignment]
    for module in ("mlx_vlmtrain", *seen["modules"]) if sys.platform == "linux" else ():
        with suppress(ImportError):  # some names are aliases that only their parent can make
            import_module(module)
    started = time.monotonic()
    must_finish(root / "timed")
    duration = time.monotonic() - started

    chance, folder, identical = random.Random(seed), root / "killed", Counter[str]()
    for number in range(kills):
        place = list(PLACES)[number % len(PLACES)]
        kill = (place, chance.randrange(seen["operations"][place]), chance.random()) if PLACES[place] else None
        seconds = 300 if kill else chance.uniform(0, duration)
        while (code := run(folder, flags, kill, seconds)) == 0 and not kill:  # it finished first
            shutil.rmtree(folder)
            seconds *= 0.8
        if code != -signal.SIGKILL:
            sys.exit(f"Kill {number}, {place}, missed: the run exited with {code}.\n{(folder / 'log.txt').read_text()}")
        must_finish(folder)
        found = result(folder)
        if changed := [name for name in expected | found if expected.get(name) != found.get(name)]:
            print(f"Kill {number}, {place} ({kill or seconds}): {', '.join(changed)} differ", file=sys.stderr)
        identical[place] += not changed
        shutil.rmtree(folder)
    return identical


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", type=Path, help="a checkpoint's folder (a tiny Qwen2-VL)")
    parser.add_argument("--data", type=Path, help="a file with image rows (five rows with 0 to 3 images)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        if not (given.model and given.data):
            subprocess.run([sys.executable, "-c", BUILD, root], cwd=TESTS, check=True)
        model, data = (
            str(path.resolve()) for path in (given.model or root / "model", given.data or root / "rows.jsonl")
        )
        flags = ["--model", model, "--data", data, "--val-data", data, *FLAGS.split()]
        identical = trials(root, flags, given.kills, given.seed)
    for place, count in identical.items():
        print(f"{count:4} identical after a kill {place}")
    print(f"{identical.total()} of {given.kills} reruns are identical to the unbroken run.")
    return int(identical.total() != given.kills)


if __name__ == "__main__":
    sys.exit(main())
