"""This module loads a tuned BLAS on Linux in place of MLX's reference one. It must run before MLX is imported."""

import ctypes
import os
import sys


def _load_tuned_blas() -> str | None:
    """Returns advice for the user if matrix products will be slow."""
    if sys.platform != "linux" or any(name in os.environ.get("LD_PRELOAD", "") for name in ("blas", "mkl")):
        return None
    too_late = "mlx.core" in sys.modules
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        return "No tuned BLAS found. For about 60 times the speed: sudo apt install libopenblas0-pthread"
    return "Import mlx_vlmtrain before mlx: it loads a BLAS that is about 60 times faster." if too_late else None


ADVICE = _load_tuned_blas()
