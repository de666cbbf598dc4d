"""Do everything that lora does before its first update, then stop. No weights are fetched."""

import json
import sys

from .cli import Arguments, parser_for, run_command
from .config import TrainConfig
from .flags import parse_training


def command(argv: Arguments) -> None:
    parser = parser_for("check", __doc__)
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    given = parse_training(parser, argv)
    as_json, model, data = given.pop("json"), given.pop("model", None), given.pop("data", None)

    from .training import demo
    from .training.trainer import Trainer

    trainer = demo.trainer(model, given) if data is None else Trainer(model, data, TrainConfig(**given))
    summary = trainer.check()
    print(json.dumps(summary.to_dict(), indent=2) if as_json else summary.text(color=sys.stdout.isatty()))


if __name__ == "__main__":
    sys.exit(run_command(command))
