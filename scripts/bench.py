"""Time, memory and quality of whole training runs, as Markdown.

By default, it trains Qwen2-VL-2B with this project, transformers with PEFT, Unsloth and mlx-vlm. It needs the `dev`
extra, and skips a peer that is not installed. Finished measurements stay in --work-dir, so running the
command again continues it.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Protocol

from benchmarks import (
    comparison,
    distillation,
    labelling,
    launches,
    memory,
    peak_share,
    photos,
    qat,
    quality,
    time_to_score,
)
from benchmarks.sides import CHOICES
from benchmarks.workspace import Workspace


class Section(Protocol):
    """A module that makes one part of the report."""

    NAMES: tuple[str, ...]  # what --only calls its workloads

    def run(self, workspace: Workspace, args: argparse.Namespace) -> bool:
        """Measure what is asked for and not yet saved. False if any of it failed."""

    def report(self, workspace: Workspace) -> str:
        """Markdown for what is saved, or nothing."""


SECTIONS: tuple[Section, ...] = (
    quality,
    qat,
    labelling,
    distillation,
    comparison,
    time_to_score,
    peak_share,
    photos,
    launches,
    memory,
)


def folder(path: str) -> Path:
    if not Path(path).is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a folder")
    return Path(path).resolve()


def parse_args() -> argparse.Namespace:
    names = [name for section in SECTIONS for name in section.NAMES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work-dir",
        type=Path,
        default=Path(tempfile.gettempdir()) / "mlx-vlmtrain-bench",
        help="holds models (10 GB without Metal), logs and measurements (default: %(default)s)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["quality", *names],
        default=list(comparison.NAMES),
        metavar="WORKLOAD",
        help=", ".join(names) + "; quality is all of quality-* (default: the two qwen-*)",
    )
    parser.add_argument("--tasks", type=folder, help="holds fruit/ and cells/, for quality, qat, labelling and fruit-*")
    parser.add_argument(
        "--thorough", action="store_true", help="more seeds and settings for quality; on a CPU, every peer as on a Mac"
    )
    parser.add_argument("--sides", nargs="+", choices=CHOICES, default=CHOICES, help="the trainers to run")
    parser.add_argument(
        "--baseline", type=folder, help="another checkout of this project, such as a release, to time beside it"
    )
    parser.add_argument("--unsloth", type=folder, help="the folder that `pip install --target` put Unsloth in")
    parser.add_argument("--again", action="store_true", help="repeat measurements that are already saved")
    parser.add_argument("--report", action="store_true", help="run nothing, and print what is saved")
    parser.add_argument(
        "--qwen",
        default="Qwen/Qwen2-VL-2B-Instruct",
        help="hub id or folder; one without weights gets random ones (default: %(default)s)",
    )
    parser.add_argument(
        "--smolvlm", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="hub id or folder (default: %(default)s)"
    )
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "mlx_vlmtrain").is_dir():
        parser.error(f"--baseline {args.baseline} has no mlx_vlmtrain/. Give the root of a checkout.")
    return args


def main() -> int:
    args = parse_args()
    args.only += quality.NAMES * ("quality" in args.only)
    sources = {"qwen": args.qwen, "smolvlm": args.smolvlm}
    sources = {model: str(Path(name).resolve()) if Path(name).is_dir() else name for model, name in sources.items()}
    baseline, unsloth = (path and str(path) for path in (args.baseline, args.unsloth))
    workspace = Workspace(args.work_dir.resolve(), sources, baseline, unsloth)
    succeeded = [] if args.report else [section.run(workspace, args) for section in SECTIONS]
    print("\n\n".join(filter(None, (section.report(workspace) for section in SECTIONS))))
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
