"""Runs `mlx-vlmtrain <command>`, which is the same as `python -m mlx_vlmtrain.<command>`."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version

from .cli import run_command

COMMANDS = {
    "lora": "train",
    "check": "do everything that lora does before its first update, then stop",
    "generate": "answer one prompt",
    "predict": "answer for many pictures, PDFs or videos, into a CSV or JSONL file",
    "evaluate": "score the base model against the tuned one",
    "audit": "rank the training rows that are most likely to be mislabelled",
    "review": "label pictures in a browser, and train on the labels from there",
    "export": "write the result for PEFT, transformers, mlx-vlm, llama.cpp or Ollama",
}


def main() -> int:
    parser = argparse.ArgumentParser("mlx-vlmtrain", description="Fine-tune vision-language models with MLX.")
    parser.add_argument("--version", action="version", version=version("mlx-vlmtrain"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, job in COMMANDS.items():
        commands.add_parser(name, help=job)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    return run_command(import_module(f"mlx_vlmtrain.cli.{name}").command)


if __name__ == "__main__":
    sys.exit(main())
