"""How a prompt's answers fared, in plain values that ranks can exchange, and the figures that are logged of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypedDict

import numpy as np

from ..objectives.policy import Group, are_equal
from ..rewards.reward import Answers

SAMPLE_CHARACTERS = 2000


class GroupStats(TypedDict):
    place: int  # among the prompts that were sampled together
    rewards: list[float | None]
    lengths: list[int]
    truncated: int
    are_identical: bool
    logged: dict[str, list[float]]  # each reward's own values, and what users' functions logged
    kl: float  # summed over the tokens, in validation
    sample: dict[str, Any]


def outcome_of(place: int, row: int, group: Group, answers: Answers, scores: Sequence[dict[str, float]]) -> GroupStats:
    logged = defaultdict(list, {f"logged/{name}": values for name, values in answers.metrics.items()})
    for name, value in (pair for own in scores for pair in own.items()):
        logged[f"rewards/{name}"].append(value)
    rewards = [attempt.reward for attempt in group]

    def shown(index: int) -> dict[str, Any]:
        extras = {name: str(values[index]) for name, values in answers.extras.items() if index < len(values)}
        text = answers.texts[index]
        text = text if len(text) <= SAMPLE_CHARACTERS else f"{text[:SAMPLE_CHARACTERS]} …"
        return {"text": text, "reward": rewards[index]} | ({"extras": extras} if extras else {})

    ranked = sorted(range(len(group)), key=lambda index: (rewards[index] is not None, rewards[index] or 0))
    where = str(answers.example.conversation.where)
    return GroupStats(
        place=place,
        rewards=rewards,
        lengths=[attempt.sequence.targets for attempt in group],
        truncated=sum(attempt.is_truncated for attempt in group),
        are_identical=len(set(answers.texts)) == 1,
        logged=logged,
        kl=0.0,
        sample={"row": row, "where": where, "best": shown(ranked[-1]), "worst": shown(ranked[0])},
    )


def tokens_of(outcomes: Iterable[GroupStats]) -> int:
    return sum(sum(outcome["lengths"]) for outcome in outcomes)


def mean_reward(outcomes: Iterable[GroupStats]) -> float:
    return _mean([reward for outcome in outcomes for reward in outcome["rewards"] if reward is not None])


def figures_of(outcomes: Sequence[GroupStats]) -> dict[str, Any]:
    rewards = [reward for outcome in outcomes for reward in outcome["rewards"]]
    figures: dict[str, Any] = {
        "reward": mean_reward(outcomes),
        "completion_length": tokens_of(outcomes) / len(rewards),
        "truncated_share": sum(outcome["truncated"] for outcome in outcomes) / len(rewards),
    }
    if len(rewards) > len(outcomes):
        figures["equal_groups"] = _mean([are_equal(outcome["rewards"]) for outcome in outcomes])
        figures["identical_groups"] = _mean([outcome["are_identical"] for outcome in outcomes])
    if unvarying := _unvarying(outcomes):
        figures["unvarying_rewards"] = unvarying
    if None in rewards:
        figures["unscored_share"] = rewards.count(None) / len(rewards)
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome["logged"]):
        figures[name] = _mean([value for outcome in outcomes for value in outcome["logged"].get(name, ())])
    telling = next((outcome for outcome in outcomes if not are_equal(outcome["rewards"])), outcomes[0])
    return figures | {"sample": telling["sample"]}


def _unvarying(outcomes: Sequence[GroupStats]) -> list[str]:
    """Returns the rewards that told no two answers to a prompt apart, or no two at all if each prompt has one."""
    groups: dict[str, list[list[float]]] = defaultdict(list)
    for key, values in (pair for outcome in outcomes for pair in outcome["logged"].items()):
        if key.startswith("rewards/"):
            groups[key.removeprefix("rewards/")].append(values)
    if len(outcomes[0]["rewards"]) == 1:
        groups = {name: [list(chain(*own))] for name, own in groups.items() if own[1:]}
    return [name for name, own in groups.items() if all(len(set(values)) == 1 for values in own)]


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else float("nan")
