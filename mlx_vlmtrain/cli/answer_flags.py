"""The flags of the commands that load a model to answer with."""

import argparse

LOADING = ("model", "adapter_path", "max_image_tokens", "quantization_bits", "dtype", "video_fps", "max_video_tokens")
# TrainConfig's settings for reading rows, and for the machine.
READING = (
    *("columns", "prompt", "system", "subset", "split", "algorithm", "box_format", "box_frame", "image_root"),
    *("encoding", "skip_bad_rows", "cache", "cache_dir", "cache_size_gb", "max_memory_gb"),
    *("ignore", "list_answers", "blank_images", "first_option"),
)


def add_model_flags(parser: argparse.ArgumentParser, needs_adapter: bool = False) -> None:
    parser.add_argument(
        "--adapter-path",
        metavar="RUN",
        required=needs_adapter,
        help="a run's folder, a checkpoint, or an adapter of mlx-vlm or PEFT",
    )
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading (as the adapter was trained, else as for lora)").add_argument
    add("--max-image-tokens", type=int, metavar="N", help="most tokens for an image")
    add("--video-fps", type=float, metavar="X", help="frames to take from each second of a video")
    add("--max-video-tokens", type=int, metavar="N", help="most tokens for a video")
    add("--quantization-bits", type=int, choices=(4, 8), help="quantize the decoder as it loads")
    add("--dtype", help="what a GPU computes in")


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, metavar="N", default=512, help="most tokens in an answer (512)")
    parser.add_argument(
        "--thinking", "--enable-thinking", action="store_true", help="let a thinking model reason first"
    )
    add_form_flags(parser)


def add_form_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json-schema", metavar="FILE", help="every finished answer is JSON that this schema accepts")
    parser.add_argument("--choices", action="extend", nargs="+", metavar="ANSWER", help="every answer is one of these")
