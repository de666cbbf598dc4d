"""Answer for many pictures, PDFs, videos or rows, into a CSV or JSONL file. The same command continues it."""

import json

from ..config import TrainConfig
from ..errors import InputError
from ..system.console import counted, say
from . import Arguments
from .flags import (
    FILTERS,
    LOADING,
    add_answer_flags,
    add_config_flags,
    add_loading_flags,
    add_model_flags,
    add_unconstrained_flag,
    parser_for,
    warn_of_unused_seed,
)

_SETTINGS = (
    *("columns", "prompt", "system", "subset", "split", "image_root", "encoding", "ignore", "blank_images"),
    *("cache", "cache_dir", "max_memory_gb", "wire_memory"),
)


def command(argv: Arguments) -> None:
    parser = parser_for("predict", __doc__)
    add_model_flags(parser)
    parser.add_argument(
        "--data", "--dataset", action="extend", nargs="+", required=True, help="a folder, files, a pattern, or rows"
    )
    parser.add_argument(
        "--output-path", metavar="FILE", help=".csv, .jsonl, or .json for Label Studio (JSONL on standard output)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file, instead of continuing it")
    parser.add_argument("--per-page", action="store_true", help="answer each page of a document, and not the whole")
    add_answer_flags(parser)
    parser.add_argument("--no-thinking", dest="thinking", action="store_false", help="even if the adapter learned to")
    parser.set_defaults(thinking=None)
    add_unconstrained_flag(parser)
    add_loading_flags(parser)
    add_config_flags(parser, only=_SETTINGS)
    given = vars(parser.parse_args(argv))

    from .. import load

    warn_of_unused_seed(given)
    config = TrainConfig(**{name: given[name] for name in (*_SETTINGS, "overwrite") if name in given})
    model, path = load(**{name: given[name] for name in LOADING}, ignore=config.ignore, lazy=True), given["output_path"]
    asking = ("max_tokens", "thinking", "json_schema", "choices", "unconstrained", "per_page")
    options = {name: given[name] for name in (*asking, "temperature", "seed", *FILTERS)}
    answered, are_scores, first_error = 0, False, None
    for result in model.iter_predict(given["data"], path, config, **options):
        answered, are_scores = answered + ("answer" in result), are_scores or "score" in result
        first_error = first_error or ("error" in result and f"{result['where']}: {result['error']}")
        if path is None:
            print(json.dumps(result, default=str), flush=True)
    if not answered:
        raise InputError(f"No row could be answered. {first_error}")
    if path:
        written = f"the scores of {counted(answered, 'row')}" if are_scores else counted(answered, "answer")
        say(f"Wrote {written} to {path}")
