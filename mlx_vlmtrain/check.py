"""Do everything that lora does before its first update, then stop. No weights are fetched."""

import json
import os
import sys

from .cli.command import Arguments, parser_for, run_command
from .cli.flags import parse_training
from .config import TrainConfig
from .errors import TrainingError
from .system.console import say


def command(argv: Arguments) -> None:
    parser = parser_for("check", __doc__)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument("--self-test", action="store_true", help="instead, compare this device with the CPU")
    given = parse_training(parser, argv)
    if given.pop("self_test"):
        return _self_test(given["json"])
    as_json, model, data = given.pop("json"), given.pop("model", None), given.pop("data", None)

    from .api.trainer import Trainer
    from .cli import demo

    trainer = demo.trainer(model, given) if data is None else Trainer(model, data, TrainConfig(**given))
    summary = trainer.check()
    print(json.dumps(summary.to_dict(), indent=2) if as_json else summary.text(color=sys.stdout.isatty()))


def _self_test(as_json: bool) -> None:
    os.environ["MLX_ENABLE_TF32"] = "0"  # or an M5 rounds float32 products, by about the tolerance
    from .kernels import device
    from .training.self_test import self_test

    say(
        f"Comparing {device.name()} with the CPU{'' if device.on_gpu() else '. There is no GPU, so this tests little'}."
    )
    results = self_test()
    print(
        json.dumps([{"passed": r.passed, "result": str(r)} for r in results])
        if as_json
        else "\n".join(map(str, results))
    )
    if not all(result.passed for result in results):
        raise TrainingError("This device does not give the CPU's numbers. Upgrade mlx, and report it if that persists.")


if __name__ == "__main__":
    sys.exit(run_command(command))
