"""The report's section on video: whether memory grows with a clip's length."""

import argparse
from dataclasses import asdict
from pathlib import Path

from .markdown import table
from .own_runs import Result, run_missing, train, write
from .process import run_module
from .workspace import Workspace

NAMES = ("video-length",)
MINUTES = (1, 10)


def measure(workspace: Workspace) -> Result:
    folder, results = workspace.fresh_folder("video-length"), {}
    for minutes in MINUTES:
        clip, log = folder / f"{minutes}.mp4", folder / f"{minutes}.txt"
        run_module(["benchmarks.video_run", str(clip), str(60 * minutes)], log)
        decoding = run_module(["benchmarks.video_run", str(clip)], log)
        data = write(workspace, "video", [{"video": str(clip), "question": "What moves?", "answer": "Squares."}])
        run = train(workspace, "video-run", Path("smolvlm2"), data, "--iters 1 --max-video-tokens 256 --no-cache")
        frames, size = int(log.read_text().split()[-1]), clip.stat().st_size
        results[minutes] = {"bytes": size, "frames": frames, "decoding": asdict(decoding), "run": run["usage"]}
    return results


def run(workspace: Workspace, args: argparse.Namespace) -> bool:
    return run_missing(workspace, args, {"video-length": measure})


def report(workspace: Workspace) -> str:
    saved = workspace.load("video-length")
    if not saved:
        return ""
    rows = [
        [minutes, f"{own['bytes'] / 1e6:.0f}", str(own["frames"])]
        + [
            f"{own[part][key]:.{digits}f}"
            for part in ("decoding", "run")
            for key, digits in (("peak_rss_gb", 2), ("wall_seconds", 0))
        ]
        for minutes, own in saved["runs"].items()
    ]
    header = ["minutes", "file, MB", "frames kept", "decoding, GB", "decoding, s", "run, GB", "run, s"]
    method = (
        "SmolVLM2-256M and an H.264 clip of 1280 x 720 at 30 frames a second. Each figure is the peak or the time\n"
        "of a whole process: one that checks and decodes the clip at the default budget, and a run of one update on\n"
        "4 of its frames."
    )
    return "\n\n".join(["## The length of a video", method, table(header, rows)])
