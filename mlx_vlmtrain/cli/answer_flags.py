"""The flags of the commands that load a model to answer with."""

import argparse

LOADING = ("model", "adapter_path", "max_image_tokens", "quantization_bits", "dtype", "video_fps", "max_video_tokens")
# TrainConfig's settings for reading rows, and for the machine.
READING = (
    *("columns", "prompt", "system", "subset", "split", "algorithm", "box_format", "box_frame", "image_root"),
    *("encoding", "skip_bad_rows", "cache", "cache_dir", "cache_size_gb", "max_memory_gb"),
    *("ignore", "list_answers", "blank_images", "first_option"),
)


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    parser.add_argument("--adapter-path", help="a run's folder, a checkpoint, or an adapter of mlx-vlm or PEFT")
    parser.add_argument("--max-image-tokens", type=int, help="most tokens for an image (the adapter's, else 1280)")
    parser.add_argument("--video-fps", type=float, help="frames from each second (the adapter's, else the model's)")
    parser.add_argument("--max-video-tokens", type=int, help="most tokens for a video (the adapter's, else 2560)")
    parser.add_argument("--quantization-bits", type=int, choices=(4, 8), help="quantize the decoder as it loads")
    parser.add_argument("--dtype", help="what a GPU computes in (the adapter's, else the model's)")


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, default=512, help="most tokens in an answer (512)")
    parser.add_argument(
        "--thinking", "--enable-thinking", action="store_true", help="let a thinking model reason first"
    )
    add_form_flags(parser)


def add_form_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json-schema", metavar="FILE", help="every finished answer is JSON that this schema accepts")
    parser.add_argument("--choices", action="extend", nargs="+", metavar="ANSWER", help="every answer is one of these")
