"""Answer one prompt, streamed."""

from ..system.console import warn
from .command import Arguments
from .flags import parser_for


def command(argv: Arguments) -> None:
    parser = parser_for("generate", __doc__)
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    parser.add_argument("--adapter-path", help="a run's folder, a checkpoint, or an adapter of mlx-vlm or PEFT")
    parser.add_argument("--image", action="extend", nargs="+", default=[], help="path or URL; repeatable")
    parser.add_argument("--prompt", help="the question (the one that the adapter was trained with)")
    parser.add_argument("--system", help="a system message (the one that the adapter was trained with)")
    parser.add_argument("--max-tokens", type=int, default=512, help="most tokens in the answer (512)")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy (0)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (0)")
    parser.add_argument(
        "--thinking", "--enable-thinking", action="store_true", help="let a thinking model reason first"
    )
    parser.add_argument("--max-image-tokens", type=int, help="most tokens for an image (the adapter's, else 1280)")
    parser.add_argument("--quantization-bits", type=int, choices=(4, 8), help="quantize the decoder as it loads")
    parser.add_argument("--dtype", help="what a GPU computes in (the adapter's, else the model's)")
    parser.add_argument(
        "--ignore", action="extend", nargs="+", default=[], help="files beside the adapter to do without"
    )
    given = vars(parser.parse_args(argv))

    from ..api.model import load

    if given["seed"] and not given["temperature"]:
        warn("--seed has no effect without --temperature.")
    loading = ("model", "adapter_path", "max_image_tokens", "quantization_bits", "dtype", "ignore")
    model = load(**{name: given.pop(name) for name in loading})
    for piece in model.stream(given.pop("prompt"), given.pop("image"), **given):
        print(piece, end="", flush=True)
    print()
