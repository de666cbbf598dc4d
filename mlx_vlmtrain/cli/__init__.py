"""The commands: flags, exit codes and printing."""

from .command import run_command

__all__ = ["run_command"]
