"""Presents an RL run: its headline rewards, its sampled answers, and warnings about groups with no advantage."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config import BUILT_IN_REWARDS
from ..data.example import Example
from ..objectives import objective_named
from ..objectives.base import PolicyGradientObjective
from ..system.console import counted, warn
from ..training.callbacks import Callback
from ..training.rewards.reward_model import RewardModel
from .charts import History

NEARLY_ALL = 0.9
JUDGED_GROUPS = 32  # so many consecutive groups are enough for a warning during a run
SHOWN_SAMPLES = 12


def reward_warning(updates: Sequence[Mapping[str, Any]], algorithm: str) -> str | None:
    """Returns a warning if nearly all the groups of these updates had equal rewards, or if one reward never varied."""
    return _equal_groups(updates, algorithm) or _unvarying_rewards(updates)


def _equal_groups(updates: Sequence[Mapping[str, Any]], algorithm: str) -> str | None:
    if not updates:
        return None
    groups = [update["rows"] for update in updates]
    equal, identical = (
        np.average([line[f"{kind}_groups"] for line in updates], weights=groups) for kind in ("equal", "identical")
    )
    if equal < NEARLY_ALL:
        return None
    rewards = [line["reward"] for line in updates if line["reward"] is not None and np.isfinite(line["reward"])]
    if not rewards:
        return "No reward applied to any answer, so nothing is learned. Make a function return numbers, and not None."
    if identical >= equal / 2:
        cause = "The model gives one answer every time. If that is wrong, raise --temperature or widen the filters."
    elif functions := _custom(_never_varied(updates)):
        cause = f"The answers are not alike, but the rewards do not tell them apart. {_debugging_advice(functions)}"
    else:
        cause = (
            "The answers differ, but the rewards do not tell them apart. If they are all wrong, give a reward that "
            "pays for coming near, such as anls, or start from a supervised run with --adapter-path. If they are all "
            "right, the rows are too easy."
        )
    objective = objective_named(algorithm)
    has_values = issubclass(objective, PolicyGradientObjective) and objective.needs_values
    effect = (
        "Such a group shows no better answer" if has_values else f"{algorithm.upper()} learns nothing from such a group"
    )
    return (
        f"In {equal:.0%} of {sum(groups):,} groups, every answer got the same reward ({np.mean(rewards):.3g} on "
        f"average). {effect}. {cause}"
    )


def _unvarying_rewards(updates: Sequence[Mapping[str, Any]]) -> str | None:
    names = _never_varied(updates)
    if not names:
        return None
    prompts, functions = sum(line["rows"] for line in updates), _custom(names)
    subject = f"The reward {names[0]} has" if len(names) == 1 else f"The rewards {', '.join(names)} have"
    advice = (
        _debugging_advice(functions) if functions else "The report's sampled answers show whether all pass or none."
    )
    return f"{subject} not varied within any of {counted(prompts, 'group')} of answers, and taught nothing. {advice}"


def _never_varied(updates: Sequence[Mapping[str, Any]]) -> list[str]:
    """Names the rewards that were constant within every group. One that applied to no answer counts as constant."""
    names = dict.fromkeys(name for line in updates for name in line.get("unvarying_rewards", ()))
    return [
        name
        for name in names
        if all(name in line.get("unvarying_rewards", ()) or f"rewards/{name}" not in line for line in updates)
    ]


def _custom(names: Sequence[str]) -> list[str]:
    return [name for name in names if name not in (*BUILT_IN_REWARDS, RewardModel.name)]


def _debugging_advice(functions: Sequence[str]) -> str:
    return (
        f"Try {', '.join(functions)} on the report's sampled answers. A function gives them all one score if it "
        "misreads `completions`, which are lists of messages where the prompt is messages, if it looks for what the "
        "chat template writes, or if it pays only for what none of them reaches within --max-completion-length."
    )


class RewardMonitor(Callback):
    """Warns during a run of rewards that give no learning signal. It gives each warning once."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm

    def on_start(self, run: Mapping[str, Any]) -> None:
        self._recent: list[Mapping[str, Any]] = []
        self._first: list[Mapping[str, Any]] = []  # later, a reward may stop varying because it has been learned
        self._warned: set[str] = set()

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        if "unscored_share" in metrics:
            share = f"{metrics['unscored_share']:.0%} of the answers in update {metrics['step']}"
            self._warn_once(
                "unscored",
                f"No reward applied to {share}, or the reward model could not read them, so they are not learned from.",
            )
        if "equal_groups" in metrics:
            self._recent.append(metrics)
            while _is_enough(self._recent[1:]):
                del self._recent[0]
        if _is_enough(self._recent):
            self._warn_once("equal", _equal_groups(self._recent, self._algorithm))
        if not _is_enough(self._first):
            self._first.append(metrics)
        if _is_enough(self._first):
            self._warn_of_unvarying()

    def on_end(self, status: str) -> None:
        self._warn_once("equal", _equal_groups(self._recent, self._algorithm))
        self._warn_of_unvarying()

    def _warn_of_unvarying(self) -> None:
        if "equal" not in self._warned:  # that warning covers every reward
            self._warn_once("unvarying", _unvarying_rewards(self._first))

    def _warn_once(self, topic: str, message: str | None) -> None:
        if message and topic not in self._warned:
            self._warned.add(topic)
            warn(message)


def _is_enough(updates: Sequence[Mapping[str, Any]]) -> bool:
    return sum(line["rows"] for line in updates) >= JUDGED_GROUPS


def last_rewards(folder: Path) -> dict[str, float]:
    """Returns the last rewards that the run logged, under the names of `TrainResult`'s fields."""
    history = History(folder)
    return {name: value for name in ("reward", "val_reward", "val_reward_accuracy") for value in history.values(name)}


def reward_headline(history: History, algorithm: str) -> list[tuple[str, str, str]]:
    """Returns the rewards for the top of the report, each as a label, a value and a remark."""
    held_out, trained, accuracy = map(history.values, ("val_reward", "reward", "val_reward_accuracy"))
    metrics = []
    if accuracy and objective_named(algorithm).trains_reward_model:
        metrics.append(("Held-out accuracy", f"{accuracy[-1]:.0%}", "of pairs; chance is 50%"))
    if held_out:
        metrics.append(("Held-out reward", f"{held_out[-1]:.3f}", f"from {held_out[0]:.3f}"))
    if trained:
        tenth = len(trained) // 10 + 1  # one update's reward is mostly its prompts' doing
        metrics.append(("Training reward", f"{np.mean(trained[-tenth:]):.3f}", f"from {np.mean(trained[:tenth]):.3f}"))
    return metrics


def samples_of(history: History, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """Returns a few of the logged samples, evenly spread over the run, each with its prompt and images."""
    count = len(history.samples) if examples else 0
    shown = []
    for index in np.linspace(0, count - 1, min(count, SHOWN_SAMPLES)).round().astype(int):
        step, sample = history.samples[index]
        example = examples[sample["row"]]
        *_, question, answer = example.conversation.turns
        reference = answer.text if example.conversation.is_answered else None
        shown.append(
            sample | {"step": step, "images": example.images, "question": question.text, "reference": reference}
        )
    return shown
