"""Rank the training rows that are most likely to be mislabelled, as a page and a CSV file."""

from pathlib import Path

from ..system.console import say
from ..system.files import SUSPECTS_PAGE, SUSPECTS_TABLE
from . import Arguments
from .flags import READING, add_config_flags, add_model_flags, data_of, parser_for


def command(argv: Arguments) -> None:
    parser = parser_for("audit", __doc__)
    add_model_flags(parser, needs_adapter=True)
    parser.add_argument("--output-path", metavar="FOLDER", help="for suspects.html and suspects.csv (the adapter's)")
    parser.add_argument("--data", "--dataset", action="append", help="rows, as lora reads them (the run's own)")
    parser.add_argument("--max-tokens", type=int, help="most tokens in an answer (twice the longest given one + 16)")
    parser.add_argument("--dtype", help="what a GPU computes in (the adapter's, else the model's)")
    add_config_flags(parser, only=READING)
    given = parser.parse_args(argv)

    from .. import load

    settings = {name: getattr(given, name) for name in READING if name in given}
    model = load(given.model, given.adapter_path, dtype=given.dtype, ignore=settings.get("ignore", ()), lazy=True)
    folder = Path(given.output_path or model.adapter_path or "").expanduser()
    print(model.audit(data_of(given.data or ()), settings, max_tokens=given.max_tokens, output_path=folder))
    say(f"The pictures are in {folder / SUSPECTS_PAGE}, and every row is in {folder / SUSPECTS_TABLE}")
