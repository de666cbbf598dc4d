"""Score the base model, the tuned model, and the tuned model with each row given another row's image."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..system.console import say
from ..system.files import COMPARISON_FILE, EVALUATION_FILE
from . import Arguments
from .flags import (
    LOADING,
    READING,
    add_config_flags,
    add_constraint_flags,
    add_loading_flags,
    add_model_flags,
    add_unconstrained_flag,
    data_of,
    parser_for,
)

_SETTINGS = (*READING, "include_trained")


def command(argv: Arguments) -> None:
    parser = parser_for("evaluate", __doc__)
    add_model_flags(parser)
    parser.add_argument(
        "--data", "--dataset", action="append", help="held-out rows, as lora reads them; repeatable (the run's own)"
    )
    parser.add_argument("--max-rows", type=int, help="score a random sample of this many rows (all)")
    parser.add_argument("--max-tokens", type=int, help="most tokens in an answer (twice the longest reference + 16)")
    parser.add_argument("--predictions", metavar="FILE", help=f"every answer, as JSONL ({EVALUATION_FILE} in the run)")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--against", metavar="RUN", help="instead, compare with this other run on the same rows")
    add_constraint_flags(parser)
    add_unconstrained_flag(parser)
    add_loading_flags(parser)
    add_config_flags(parser, only=_SETTINGS)
    given = parser.parse_args(argv)

    from .. import load

    settings = {name: getattr(given, name) for name in _SETTINGS if name in given}
    loading = {"dtype": given.dtype, "ignore": settings.get("ignore", ()), "lazy": True}
    model = load(**{name: getattr(given, name) for name in LOADING} | loading)
    name = COMPARISON_FILE if given.against else EVALUATION_FILE
    predictions = given.predictions or (model.adapter_path and model.adapter_path / name)
    asking = ("max_rows", "max_tokens", "json_schema", "choices", "unconstrained")
    options = {name: getattr(given, name) for name in asking}
    score: Callable[..., Any] = model.evaluate
    if given.against:
        try:
            score = partial(model.compare, load(None, given.against, **loading))
        except InputError as error:
            raise InputError(str(error).replace("--adapter-path", "--against")) from error
    result = score(data_of(list(filter(None, given.data or ()))), settings, **options, predictions=predictions)
    kept = f"Every answer is in {Path(predictions).expanduser()}" if predictions else "--predictions keeps the answers."
    say(f"{result.verdict} {kept}" if given.json else kept)
    print(json.dumps(result.to_dict(), indent=2) if given.json else result)
