"""Summarizes each group of rollouts in plain values that ranks can exchange, and makes the logged metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypedDict

import numpy as np

from ...objectives.base import Group, are_equal
from ..rewards.base import Answers

SAMPLE_CHARACTERS = 2000


class GroupStats(TypedDict):
    position: int  # among the prompts that were sampled together
    rewards: list[float | None]
    lengths: list[int]
    truncated: int
    are_identical: bool
    logged: dict[str, list[float]]  # each reward's own values, and what users' functions logged
    kl: float  # summed over the tokens, in validation
    sample: dict[str, Any]


def group_stats(
    position: int, row: int, group: Group, answers: Answers, scores: Sequence[dict[str, float]]
) -> GroupStats:
    logged = defaultdict(list, {f"logged/{name}": values for name, values in answers.metrics.items()})
    for name, value in (pair for own in scores for pair in own.items()):
        logged[f"rewards/{name}"].append(value)
    rewards = [rollout.reward for rollout in group]

    def shown(index: int) -> dict[str, Any]:
        extras = {name: str(values[index]) for name, values in answers.extras.items() if index < len(values)}
        text = answers.texts[index]
        text = text if len(text) <= SAMPLE_CHARACTERS else f"{text[:SAMPLE_CHARACTERS]} …"
        return {"text": text, "reward": rewards[index]} | ({"extras": extras} if extras else {})

    ranked = sorted(range(len(group)), key=lambda index: (rewards[index] is not None, rewards[index] or 0))
    where = str(answers.example.conversation.where)
    return GroupStats(
        position=position,
        rewards=rewards,
        lengths=[rollout.sequence.targets for rollout in group],
        truncated=sum(rollout.is_truncated for rollout in group),
        are_identical=len(set(answers.texts)) == 1,
        logged=logged,
        kl=0.0,
        sample={"row": row, "where": where, "best": shown(ranked[-1]), "worst": shown(ranked[0])},
    )


def completion_tokens(groups: Iterable[GroupStats]) -> int:
    return sum(sum(stats["lengths"]) for stats in groups)


def mean_reward(groups: Iterable[GroupStats]) -> float:
    return _mean([reward for stats in groups for reward in stats["rewards"] if reward is not None])


def reward_metrics(groups: Sequence[GroupStats]) -> dict[str, Any]:
    """Returns the metrics of an update or a validation, with one group's best and worst answer as `sample`."""
    rewards = [reward for stats in groups for reward in stats["rewards"]]
    metrics: dict[str, Any] = {
        "reward": mean_reward(groups),
        "completion_length": completion_tokens(groups) / len(rewards),
        "truncated_share": sum(stats["truncated"] for stats in groups) / len(rewards),
    }
    if len(rewards) > len(groups):
        metrics["equal_groups"] = _mean([are_equal(stats["rewards"]) for stats in groups])
        metrics["identical_groups"] = _mean([stats["are_identical"] for stats in groups])
    if unvarying := _unvarying(groups):
        metrics["unvarying_rewards"] = unvarying
    if None in rewards:
        metrics["unscored_share"] = rewards.count(None) / len(rewards)
    for name in dict.fromkeys(name for stats in groups for name in stats["logged"]):
        metrics[name] = _mean([value for stats in groups for value in stats["logged"].get(name, ())])
    telling = next((stats for stats in groups if not are_equal(stats["rewards"])), groups[0])
    return metrics | {"sample": telling["sample"]}


def _unvarying(groups: Sequence[GroupStats]) -> list[str]:
    """Returns the rewards that told no two answers to a prompt apart, or no two at all if each prompt has one."""
    by_name: dict[str, list[list[float]]] = defaultdict(list)
    for key, values in (pair for stats in groups for pair in stats["logged"].items()):
        if key.startswith("rewards/"):
            by_name[key.removeprefix("rewards/")].append(values)
    if len(groups[0]["rewards"]) == 1:
        by_name = {name: [list(chain(*own))] for name, own in by_name.items() if own[1:]}
    return [name for name, own in by_name.items() if all(len(set(values)) == 1 for values in own)]


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else float("nan")
