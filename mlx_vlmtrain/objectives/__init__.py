"""Holds the losses, one file for each --algorithm. `sft.py` is the shortest, and `base.py` says what each may declare.

To add one, write a file here that sets `OBJECTIVE` to a subclass of `Objective`. Its name becomes the flag's value.
"""

from importlib import import_module

from ..config import ALGORITHMS, TrainConfig
from ..errors import InputError
from ..options import flag
from .base import Objective
from .sft import SFTLoss

OBJECTIVES: dict[str, type[Objective]] = {name: import_module(f"{__name__}.{name}").OBJECTIVE for name in ALGORITHMS}
# To go on without one of these would train something other than what was meant. Other unread settings get a warning.
_NEVER_IGNORED = (
    *("reference_model", "reward_functions", "reward_functions_file", "reward_model", "reward_weights"),
    *("reward_schema", "teacher", "json_schema", "choices"),
)


def objective_named(algorithm: str | None) -> type[Objective]:
    """Returns the class for a name. Another program's adapter has none, and its rows are read as SFT reads them."""
    return OBJECTIVES.get(algorithm or "", SFTLoss)


def build_objective(config: TrainConfig) -> Objective:
    """Returns the objective that `config` names, or refuses settings that it cannot honour."""
    kind = OBJECTIVES[config.algorithm]
    for name in _NEVER_IGNORED:
        if getattr(config, name) and name not in kind.settings:
            raise InputError(
                f"{flag(name)} is not used by --algorithm {config.algorithm}. "
                f"Give --algorithm {algorithms_that_read(name)}, or drop it."
            )
    return kind(config)


def algorithms_that_read(setting: str) -> str:
    """Lists them for a message, as in "grpo or ppo". It is empty for a setting that is no objective's own."""
    names = [name for name, kind in OBJECTIVES.items() if setting in kind.settings]
    return " or ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
