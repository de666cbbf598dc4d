"""Write a tuning for another program, and check it by loading it again."""

from .command import Arguments
from .flags import parser_for


def command(argv: Arguments) -> None:
    parser = parser_for("export", __doc__)
    parser.add_argument(
        "--adapter-path", required=True, help="a run's folder, a checkpoint, or an adapter of mlx-vlm or PEFT"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=("peft", "hf", "mlx"),
        help="an adapter for PEFT, a fused model for transformers, or a fused model for mlx-vlm",
    )
    parser.add_argument("--output-path", required=True, help="a new or empty folder")
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    parser.add_argument(
        "--quantization-bits", type=int, choices=(4, 8), help="with --format mlx, quantize the fused decoder"
    )
    parser.add_argument(
        "--ignore", action="extend", nargs="+", default=[], help="files beside the adapter to do without"
    )
    given = vars(parser.parse_args(argv))

    from ..exporting import export_adapter

    print(export_adapter(**given))
