"""Score the base model, the tuned model, and the tuned model with each row given another row's image."""

import json
from pathlib import Path

from ..system.console import say
from ..system.files import check_output
from ..system.own_files import COMPARISON_FILE, EVALUATION_FILE
from .answer_flags import READING, add_form_flags, add_model_flags
from .command import Arguments
from .flags import add_config_flags, data_of, parser_for

_SETTINGS = (*READING, "include_trained")


def command(argv: Arguments) -> None:
    parser = parser_for("evaluate", __doc__)
    add_model_flags(parser, needs_adapter=True)
    parser.add_argument(
        "--data", "--dataset", action="append", help="held-out rows, as lora reads them; repeatable (the run's own)"
    )
    parser.add_argument("--max-rows", type=int, help="score a random sample of this many rows (all)")
    parser.add_argument("--max-tokens", type=int, help="most tokens in an answer (twice the longest reference + 16)")
    parser.add_argument("--predictions", metavar="FILE", help=f"every answer, as JSONL ({EVALUATION_FILE} in the run)")
    parser.add_argument("--dtype", help="what a GPU computes in (the adapter's, else the model's)")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--against", metavar="RUN", help="instead, compare with this other run on the same rows")
    add_form_flags(parser)
    add_config_flags(parser, only=_SETTINGS)
    given = parser.parse_args(argv)

    from ..api.model import comparison_of, evaluation_of, spec_of
    from ..evaluation.held_out import held_out, untrained
    from ..evaluation.pairing import pair_up
    from ..evaluation.scoring import Scoring
    from ..inference.generator import OutputConstraint
    from ..loader import load_model
    from ..reporting.comparison import Comparison
    from ..reporting.evaluation import Evaluation

    scoring = Scoring(given.max_rows, given.max_tokens, form=OutputConstraint.of(given.json_schema, given.choices))
    settings = {name: getattr(given, name) for name in _SETTINGS if name in given}
    data, ignore = data_of(list(filter(None, given.data or ()))), settings.get("ignore", ())
    spec = spec_of(given.model, given.adapter_path, dtype=given.dtype, ignore=ignore)
    assert spec.adapter
    name = COMPARISON_FILE if given.against else EVALUATION_FILE
    predictions = Path(given.predictions or spec.adapter.folder / name).expanduser()

    result: Comparison | Evaluation
    if given.against:
        pair = pair_up(spec, spec_of(None, given.against, dtype=given.dtype, ignore=ignore), data, settings)
        check_output(predictions, pair.inputs(), "--predictions")
        result = comparison_of(pair, lambda: load_model(spec), scoring)
    else:
        rows = untrained(held_out(spec, data, settings), spec)
        check_output(predictions, rows.inputs(spec), "--predictions")
        result = evaluation_of(load_model(spec), rows, scoring)
    result.save_predictions(predictions)
    say(f"{result.verdict + ' ' if given.json else ''}Every answer is in {predictions}")
    print(json.dumps(result.to_dict(), indent=2) if given.json else result)
