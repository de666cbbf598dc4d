"""Answer one prompt, streamed."""

from . import Arguments
from .flags import (
    LOADING,
    add_answer_flags,
    add_ignore_flag,
    add_loading_flags,
    add_model_flags,
    parser_for,
    warn_of_unused_seed,
)


def command(argv: Arguments) -> None:
    parser = parser_for("generate", __doc__)
    add_model_flags(parser)
    parser.add_argument(
        "--image", action="extend", nargs="+", default=[], help="a picture or PDF, by path or URL; repeatable"
    )
    parser.add_argument(
        "--video",
        dest="videos",
        metavar="VIDEO",
        action="extend",
        nargs="+",
        help="a video, by path or URL; repeatable",
    )
    parser.add_argument("--prompt", help="the question (the one that the adapter was trained with)")
    parser.add_argument("--system", help="a system message (the one that the adapter was trained with)")
    add_answer_flags(parser)
    add_ignore_flag(parser)
    add_loading_flags(parser)
    given = vars(parser.parse_args(argv))

    from .. import load

    warn_of_unused_seed(given)
    model = load(**{name: given.pop(name) for name in (*LOADING, "ignore")}, lazy=True)
    for piece in model.stream(given.pop("prompt"), given.pop("image"), **given):
        print(piece, end="", flush=True)
    print()
