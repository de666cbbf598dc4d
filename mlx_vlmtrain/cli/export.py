"""Write a tuning for another program, and check it by loading it again."""

from ..config import DTYPES, EXPORT_FORMATS
from . import Arguments
from .flags import add_ignore_flag, add_watchdog_flag, parser_for


def command(argv: Arguments) -> None:
    parser = parser_for("export", __doc__)
    parser.add_argument(
        "--adapter-path", required=True, help="a run's folder, a checkpoint, or an adapter of mlx-vlm or PEFT"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=EXPORT_FORMATS,
        help="an adapter for PEFT, or a fused model for transformers, for mlx-vlm, or for llama.cpp and Ollama",
    )
    parser.add_argument("--output-path", help="a new or empty folder (with --push-to-hub, ./NAME)")
    parser.add_argument("--push-to-hub", metavar="OWNER/NAME", help="also upload it, to a private repository")
    parser.add_argument("--public", action="store_true", help="with --push-to-hub, let anyone see it")
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    parser.add_argument(
        "--quantization-bits",
        type=int,
        choices=(4, 8),
        help="with --format mlx or gguf, quantize the fused decoder (for mlx, as a run with --qat did)",
    )
    parser.add_argument("--dtype", choices=DTYPES, help="a fused model's float type (the run's, else the base's)")
    add_ignore_flag(parser)
    add_watchdog_flag(parser)
    given = vars(parser.parse_args(argv))
    given["output_path"] = given["output_path"] or (given["push_to_hub"] or "").rpartition("/")[2]
    if not given["output_path"]:
        parser.error("the following arguments are required: --output-path")

    from .. import export_adapter

    print(export_adapter(**given))
