"""What the commands share: exit codes, and errors without tracebacks."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from ..errors import InputError, TrainingError
from ..system import signals
from ..system.console import say

Arguments = Sequence[str] | None


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag cannot break an old command line.
    return argparse.ArgumentParser(
        f"mlx-vlmtrain {name}", usage="%(prog)s [options]", description=description, allow_abbrev=False
    )


def run_command(command: Callable[[Arguments], None], argv: Arguments = None) -> int:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent, which is as intended
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with signals.handled_by(signal.default_int_handler):  # each is then as Ctrl-C
            command(argv)
    except InputError as error:
        say(f"Error: {error}")
        return 2
    except BrokenPipeError:  # the reader of stdout has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (TrainingError, OSError) as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    return 0
