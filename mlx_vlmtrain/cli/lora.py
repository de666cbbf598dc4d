"""Fine-tune a vision-language model. With no --data, it runs a demo. The same command continues a stopped run."""

from typing import TYPE_CHECKING, Any

from ..config import TrainConfig
from ..system.macos import relax_gpu_watchdog
from . import Arguments
from .flags import parse_training, parser_for

if TYPE_CHECKING:
    from .. import Trainer


def command(argv: Arguments) -> None:
    given = parse_training(parser_for("lora", __doc__), argv)
    trainer = trainer_for(given)
    result = trainer.train()
    if trainer.is_leader:
        if given.get("data") is None and not given.get("update") and result.finished:
            from . import demo

            print(demo.before_and_after(trainer, result))
        print(result)


def trainer_for(given: dict[str, Any]) -> "Trainer":
    """Returns the trainer that the flags ask for: of a run, of a run's next round, or of the demo."""
    settings = dict(given)
    model, data, update = (settings.pop(name, None) for name in ("model", "data", "update"))
    config = TrainConfig(**settings)
    if config.relax_gpu_watchdog:
        relax_gpu_watchdog()

    from .. import Trainer
    from . import demo

    if update:
        return Trainer.update(update, data, settings, model=model)
    return demo.trainer(model, config) if data is None else Trainer(model, data, config)
