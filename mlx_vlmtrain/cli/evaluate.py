"""Score the base model, the tuned model, and the tuned model with each row given another row's image."""

import json
from pathlib import Path

from ..system.console import say
from ..system.files import check_output
from ..system.own_files import EVALUATION_FILE
from .command import Arguments
from .flags import add_config_flags, data_of, parser_for

_SETTINGS = (
    *("columns", "prompt", "system", "subset", "split", "algorithm", "box_format", "box_frame", "image_root"),
    *("encoding", "skip_bad_rows", "cache", "cache_dir", "cache_size_gb", "max_memory_gb"),
    *("ignore", "list_answers", "blank_images", "first_option"),
)


def command(argv: Arguments) -> None:
    parser = parser_for("evaluate", __doc__)
    parser.add_argument("--adapter-path", required=True, help="a run's folder, a checkpoint, or another adapter")
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    parser.add_argument(
        "--data", "--dataset", action="append", help="held-out rows, as lora reads them; repeatable (the run's own)"
    )
    parser.add_argument("--max-rows", type=int, help="score a random sample of this many rows (all)")
    parser.add_argument("--max-tokens", type=int, help="most tokens in an answer (twice the longest reference + 16)")
    parser.add_argument("--predictions", metavar="FILE", help=f"every answer, as JSONL ({EVALUATION_FILE} in the run)")
    parser.add_argument("--dtype", help="what a GPU computes in (the adapter's, else the model's)")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add_config_flags(parser, only=_SETTINGS)
    given = parser.parse_args(argv)

    from ..api.model import evaluation_of
    from ..evaluation.held_out import held_out
    from ..loader import describe, load_model
    from ..runs.adapters import open_adapter, with_run_settings

    adapter = with_run_settings(open_adapter(given.adapter_path))
    spec = describe(given.model, adapter, getattr(given, "ignore", ()), dtype=given.dtype)
    rows = held_out(
        spec,
        data_of(list(filter(None, given.data or ()))),
        {name: getattr(given, name) for name in _SETTINGS if name in given},
    )
    predictions = Path(given.predictions or adapter.folder / EVALUATION_FILE).expanduser()
    check_output(predictions, rows.inputs(spec), "--predictions")

    evaluation = evaluation_of(load_model(spec), rows, given.max_rows, given.max_tokens)
    evaluation.save_predictions(predictions)
    say(f"{evaluation.verdict + ' ' if given.json else ''}Every answer is in {predictions}")
    print(json.dumps(evaluation.to_dict(), indent=2) if given.json else evaluation)
