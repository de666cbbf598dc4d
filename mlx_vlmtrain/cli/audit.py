"""Rank the training rows that are most likely to be mislabelled, as a page and a CSV file."""

from ..system.console import say
from .answer_flags import READING, add_model_flags
from .command import Arguments
from .flags import add_config_flags, data_of, parser_for


def command(argv: Arguments) -> None:
    parser = parser_for("audit", __doc__)
    add_model_flags(parser, needs_adapter=True)
    parser.add_argument("--output-path", metavar="FOLDER", help="for suspects.html and suspects.csv (the adapter's)")
    parser.add_argument("--data", "--dataset", action="append", help="rows, as lora reads them (the run's own)")
    parser.add_argument("--max-tokens", type=int, help="most tokens in an answer (twice the longest given one + 16)")
    parser.add_argument("--dtype", help="what a GPU computes in (the adapter's, else the model's)")
    add_config_flags(parser, only=READING)
    given = parser.parse_args(argv)

    from ..api.model import audit_of, spec_of
    from ..evaluation.audit import audited_rows
    from ..loader import load_model
    from ..reporting.audit import output_files

    settings = {name: getattr(given, name) for name in READING if name in given}
    spec = spec_of(given.model, given.adapter_path, dtype=given.dtype, ignore=settings.get("ignore", ()))
    assert spec.adapter
    rows, folder = audited_rows(spec, data_of(given.data or ()), settings), given.output_path or spec.adapter.folder
    page, table = output_files(folder, rows.inputs(spec))
    audit = audit_of(load_model(spec), rows, given.max_tokens)
    audit.save(folder)
    print(audit)
    say(f"The pictures are in {page}, and every row is in {table}")
