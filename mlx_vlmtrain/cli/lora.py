"""Fine-tune a vision-language model. With no --data, it runs a demo. The same command continues a stopped run."""

from ..config import TrainConfig
from ..system.macos import relax_gpu_watchdog
from . import Arguments
from .flags import parse_training, parser_for


def command(argv: Arguments) -> None:
    given = parse_training(parser_for("lora", __doc__), argv)
    model, data = given.pop("model", None), given.pop("data", None)
    config = TrainConfig(**given)
    if config.relax_gpu_watchdog:
        relax_gpu_watchdog()

    from .. import Trainer
    from . import demo

    trainer = demo.trainer(model, config) if data is None else Trainer(model, data, config)
    result = trainer.train()
    if trainer.is_leader:
        if data is None and result.finished:
            print(demo.before_and_after(trainer, result))
        print(result)
