"""What the commands share: exit codes, and errors without tracebacks."""

import os
import signal
import sys
from collections.abc import Callable, Sequence

from ..errors import InputError, TrainingError
from ..system import macos, signals
from ..system.console import discard, say

Arguments = Sequence[str] | None


def run_command(command: Callable[[Arguments], None], argv: Arguments = None) -> int:
    if sys.stderr is None:  # as `2>&-` leaves it
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if argv is None:  # the process is ours. Where PyTorch is installed, transformers would spend seconds importing it
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is absent, which is as intended
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # for one text, waking a thread costs more than it saves
    try:
        with signals.handled_by(signal.default_int_handler), macos.gpu_failures_explained():  # signals are as Ctrl-C
            command(argv)
    except InputError as error:
        say(f"Error: {error}")
        return 2
    except BrokenPipeError:  # the reader of stdout has had enough
        discard(sys.stdout)
        return 1
    except (TrainingError, OSError) as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    return 0
