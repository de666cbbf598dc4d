"""Running one Python process from start to exit, and what that cost."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from . import machine

SCRIPTS = Path(__file__).resolve().parent.parent


class BenchmarkError(Exception):
    """A run failed, or did other work than the workload asks for."""


@dataclass(frozen=True)
class Usage:
    wall_seconds: float
    cpu_seconds: float
    peak_rss_gb: float
    others_cpu_seconds: float | None = None


def environment(blas: bool, threads: int | None = None) -> dict[str, str]:
    env = os.environ | {"PYTHONUNBUFFERED": "1"} | ({"OPENBLAS_NUM_THREADS": str(threads)} if threads else {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPTS), env.get("PYTHONPATH")]))
    if blas and (library := machine.preloaded_blas()):
        env["LD_PRELOAD"] = library
    return env


def run_module(
    arguments: list[str],
    log: Path,
    *,
    blas: bool = True,
    expected_exit: int = 0,
    checkout: str | None = None,
    threads: int | None = None,
) -> Usage:
    """Run `python -m *arguments` with its output in `log`, on this code or that of another `checkout`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        busy, start = machine.busy_seconds(), time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment(blas, threads),
            cwd=checkout or SCRIPTS.parent,
        )
        # Unlike getrusage, wait4 counts this child alone.
        _, status, used = os.wait4(child.pid, 0)
        wall, busy = time.perf_counter() - start, machine.busy_seconds() - busy
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != expected_exit:
        tail = "\n".join(log.read_text().splitlines()[-10:])
        raise BenchmarkError(f"{arguments[0]} exited with {child.returncode}, not {expected_exit}. From {log}:\n{tail}")
    rss_unit = 1 if machine.ON_MAC else 1024
    cpu = used.ru_utime + used.ru_stime
    return Usage(wall, cpu, used.ru_maxrss * rss_unit / 1e9, others_cpu_seconds=max(busy - cpu, 0))
