"""This module checks that MLX can run here. The install runs it first, so it uses the standard library alone."""

import platform
import sys

OLDEST_MACOS = 14
_NEEDS = f"mlx_vlmtrain needs macOS {OLDEST_MACOS} or later on Apple Silicon (arm64), or Linux, where it uses the CPU."


def refusal() -> str | None:
    """Returns why MLX cannot run under this Python and what to do about it, or None if it can."""
    system, version = platform.system(), platform.mac_ver()[0]
    if system == "Linux":
        return None
    if system != "Darwin":
        return f"{_NEEDS} This is {system}. On Windows, install it inside WSL."
    if platform.machine() != "arm64":
        if "ARM64" not in platform.version():  # the kernel's own name, which Rosetta does not change
            return f"{_NEEDS} This Mac has an Intel processor. Use another machine."
        return (
            f"{_NEEDS} {sys.executable} is an Intel build of Python, running under Rosetta. Install an arm64 Python "
            "(from python.org, or Homebrew in /opt/homebrew), and make a new environment with it."
        )
    if version and int(version.partition(".")[0]) < OLDEST_MACOS:
        return f"{_NEEDS} This is macOS {version}. Update it in System Settings."
    return None


if __name__ == "__main__":
    sys.exit(refusal())
