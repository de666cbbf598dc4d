"""Score the base model, the tuned model, and the tuned model with each row given another row's image."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from .cli.command import Arguments, parser_for, run_command
from .cli.flags import add_config_flags
from .config import TrainConfig, cache_folder
from .errors import InputError
from .system.console import say
from .system.files import read_json

_FROM_THE_RUN = ("columns", "prompt", "system", "subset", "algorithm", "box_format", "box_frame")
_FLAGS = (*_FROM_THE_RUN, "image_root", "split", "skip_bad_rows", "cache", "cache_dir", "cache_size_gb")
_PREDICTIONS = "evaluate-predictions.jsonl"  # predictions.jsonl belongs to the run's report


def command(argv: Arguments) -> None:
    parser = parser_for("evaluate", __doc__)
    parser.add_argument("--adapter-path", required=True, help="a run's folder, a checkpoint, or another adapter")
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    parser.add_argument("--data", "--dataset", help="held-out rows, in any form that lora reads (the run's own)")
    parser.add_argument("--max-rows", type=int, help="score a random sample of this many rows (all)")
    parser.add_argument("--max-tokens", type=int, help="most tokens in an answer (twice the longest reference + 16)")
    parser.add_argument("--predictions", metavar="FILE", help=f"every answer, as JSONL ({_PREDICTIONS} in the run)")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add_config_flags(parser, only=_FLAGS)
    arguments = parser.parse_args(argv)
    given = {name: value for name, value in vars(arguments).items() if name in _FLAGS}

    from .adapters.adapter_file import find_adapter
    from .api.model import load

    folder = find_adapter(arguments.adapter_path).config_file.parent
    predictions = Path(arguments.predictions or folder / _PREDICTIONS)
    if not predictions.parent.is_dir():
        raise InputError(f"The folder for --predictions, {predictions.parent}, does not exist. Create it.")
    run = _run_record(folder)
    data = arguments.data
    inherited = {name: value for name, value in run.get("config", {}).items() if name in _FROM_THE_RUN or not data}
    config = TrainConfig(**inherited | given)
    source = data or _run_data(run, folder)  # before the weights are loaded
    model = load(arguments.model, arguments.adapter_path)
    limits = {"max_rows": arguments.max_rows, "max_tokens": arguments.max_tokens}
    if data:
        evaluation = model.evaluate(data, config, **limits)
    else:
        from .data.example import examples_digest
        from .data.splits import load_splits

        held_out = load_splits(source, None, model._encoder, config, cache_folder(config)).validation
        if examples_digest(held_out) != run["identity"]["validation data"]:  # else trained rows could be scored
            raise InputError(
                f"{source} does not give the rows that the run in {folder} held out: the data has changed, or the "
                "validation rows were passed in Python. Give the held-out rows with --data."
            )
        evaluation = model._evaluate(held_out, config, **limits)
    evaluation.save_predictions(predictions)
    say(f"{evaluation.verdict + ' ' if arguments.json else ''}Every answer is in {predictions}")
    print(json.dumps(evaluation.to_dict(), indent=2) if arguments.json else evaluation)


def _run_record(folder: Path) -> dict[str, Any]:
    """Of the run that this adapter, its best/ or one of its checkpoints belongs to."""
    folder = folder.resolve()
    levels = 2 if folder.parent.name == "checkpoints" else 1 if folder.name == "best" else 0
    files = (place / "run.json" for place in (folder, *folder.parents[:levels]))
    return next((read_json(file) for file in files if file.exists()), {})


def _run_data(run: dict[str, Any], folder: Path) -> str:
    words = shlex.split(run.get("command", ""))
    if "--data" not in words:
        raise InputError(f"{folder} does not record a data file to take held-out rows from. Give --data.")
    return words[words.index("--data") + 1]


if __name__ == "__main__":
    sys.exit(run_command(command))
