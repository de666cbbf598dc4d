"""Fine-tune a vision-language model. With no --data, it runs a demo. The same command continues a stopped run."""

import sys

from .cli.command import Arguments, parser_for, run_command
from .cli.flags import parse_training
from .config import TrainConfig
from .system.macos import relax_gpu_watchdog


def command(argv: Arguments) -> None:
    given = parse_training(parser_for("lora", __doc__), argv)
    model, data = given.pop("model", None), given.pop("data", None)
    if TrainConfig(**given).relax_gpu_watchdog:
        relax_gpu_watchdog()

    from .api.trainer import Trainer
    from .cli import demo

    trainer = demo.trainer(model, given) if data is None else Trainer(model, data, TrainConfig(**given))
    result = trainer.train()
    if trainer.is_leader:
        if data is None and result.finished:
            print(demo.before_and_after(trainer, result))
        print(result)


if __name__ == "__main__":
    sys.exit(run_command(command))
