"""Keep macOS from ending a long run. This module must not import MLX."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .console import warn

WATCHDOG_VARIABLE = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"


def relax_gpu_watchdog() -> None:
    """The GPU driver reads the variable once, as Metal starts."""
    if os.environ.get(WATCHDOG_VARIABLE) != "1" and sys.platform == "darwin" and "mlx.core" in sys.modules:
        warn(f"Metal may have started already. To be sure, set {WATCHDOG_VARIABLE}=1 before Python starts.")
    os.environ[WATCHDOG_VARIABLE] = "1"


def watchdog_advice(error: BaseException) -> str | None:
    """For the error that MLX raises when macOS aborts GPU work that keeps the display waiting."""
    if "Impacting Interactivity" not in str(error):
        return None
    return (
        f"macOS aborted the GPU's work to keep the display smooth ({error}). Run the command again with "
        "--relax-gpu-watchdog, and it continues from the last checkpoint."
    )


@contextmanager
def awake() -> Iterator[None]:
    """Prevents idle sleep. `-w` ends the helper with this process, even one that is killed."""
    program = shutil.which("caffeinate") if sys.platform == "darwin" else None
    if sys.platform == "darwin" and not program:
        warn("caffeinate is not on PATH, so this Mac may sleep during the run. Add /usr/bin to PATH.")
    helper = subprocess.Popen([program, "-i", "-s", "-w", str(os.getpid())]) if program else None
    try:
        yield
    finally:
        if helper:
            helper.terminate()
            helper.wait()
