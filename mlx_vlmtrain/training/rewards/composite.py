"""Chooses a run's rewards, and adds them up with their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...arguments import suggestion
from ...config import BUILT_IN_REWARDS, TrainConfig
from ...data.example import Example
from ...data.example_builder import ExampleBuilder
from ...errors import InputError
from ...inference.constraints import read_schema
from ...system.console import counted, warn
from .base import Answers, Reward
from .built_in import BuiltInReward, kind_of, suited_to
from .functions import Function, RewardFunction, functions_in, name_of, rewards_among
from .reward_model import RewardModel
from .sibling_modules import SiblingModules


@dataclass(frozen=True)
class CompositeReward:
    rewards: Sequence[Reward]
    weights: Sequence[float]
    model: RewardModel | None  # which is also the last of `rewards`

    def description(self) -> dict[str, float]:
        return {reward.name: weight for reward, weight in zip(self.rewards, self.weights)}

    def scores(self, answers: Answers) -> list[dict[str, float]]:
        """Returns, for each answer, the scores of the rewards that apply to it."""
        columns = {reward.name: reward(answers) for reward in self.rewards}
        return [
            {name: value for name, value in zip(columns, values) if value is not None}
            for values in zip(*columns.values())
        ]

    def total(self, scores: dict[str, float]) -> float | None:
        weights = self.description()
        if self.model and weights[self.model.name] and self.model.name not in scores:
            return None  # its scores have an arbitrary offset, so 0 cannot stand in for one
        return sum(weights[name] * value for name, value in scores.items()) if scores else None


def choose_rewards(
    config: TrainConfig, example_builder: ExampleBuilder, examples: Sequence[Example], model: RewardModel | None
) -> CompositeReward:
    schema = read_schema(config.reward_schema, "--reward-schema") if config.reward_schema else None
    columns = list(dict.fromkeys(name for example in examples for name in example.conversation.fields))
    file = Path(config.reward_functions_file).expanduser() if config.reward_functions_file else None
    siblings = SiblingModules(file.resolve().parent) if file else None
    defined = functions_in(file, siblings) if file and siblings else {}
    rewards: list[Reward] = [
        RewardFunction(name, function, columns, siblings)
        if function
        else BuiltInReward(name, example_builder.image_processor, schema, is_named=name in config.reward_functions)
        for name, function in _chosen(config, defined, examples, has_model=model is not None).items()
    ]
    if all(isinstance(reward, BuiltInReward) for reward in rewards) and model is None:
        _require_references([reward for reward in rewards if isinstance(reward, BuiltInReward)], examples)
    kinds = {kind_of(example.conversation) for example in examples}
    for reward in rewards:
        if isinstance(reward, BuiltInReward) and not any(map(reward.applies_to, kinds)):
            warn(f"The reward {reward.name} has no effect, since no row's answer is of the kind that it scores.")
    rewards += [model] if model else []
    if config.reward_weights and len(config.reward_weights) != len(rewards):
        raise InputError(
            f"--reward-weights has {counted(len(config.reward_weights), 'number')}, and the rewards are "
            f"{', '.join(reward.name for reward in rewards)}. Give one for each, in that order."
        )
    return CompositeReward(rewards, config.reward_weights or [1.0] * len(rewards), model)


def _chosen(
    config: TrainConfig, defined: Mapping[str, Function], examples: Sequence[Example], has_model: bool
) -> dict[str, Function | None]:
    """Maps the name of each reward to its function, or to None if it is built in. `defined` is the user's file."""
    file = config.reward_functions_file
    wanted = list(config.reward_functions) or rewards_among(defined)
    if file and not wanted:
        raise InputError(
            f"{file} defines no function that takes `completions`, no class that does, and no compute_score with "
            "EasyR1's or verl's arguments. Write def name(completions, **columns)."
        )
    if file and not any(item in defined for item in wanted if isinstance(item, str)):
        warn(f"No function of {file} is used, since --reward-functions names none of them.")
    if not wanted and not has_model:
        wanted += suited_to(examples)
    if config.reward_schema and "json_schema" in defined:
        raise InputError(f"{file} has its own json_schema, so --reward-schema would not be used. Rename that function.")
    if config.reward_schema and "json_schema" not in wanted:
        wanted.append("json_schema")
    chosen: dict[str, Function | None] = {}
    for item in wanted:
        name = name_of(item)
        if isinstance(item, str) and item not in (*defined, *BUILT_IN_REWARDS):
            known = [*rewards_among(defined), *BUILT_IN_REWARDS]
            elsewhere = "" if file else ", or give the file that defines it as --reward-functions-file"
            raise InputError(
                f"--reward-functions has {item!r}, which is unknown. {suggestion(item, known)} "
                f"Use one of {', '.join(known)}{elsewhere}.".replace("  ", " ")
            )
        # Functions may share a name, as two lambdas do. None takes a built-in one's, since a run records only names.
        while name in (*chosen, RewardModel.name) or (callable(item) and name in (*wanted, *BUILT_IN_REWARDS)):
            name = f"{name}_{len(chosen) + 1}"
        chosen[name] = item if callable(item) else defined.get(item)
    return chosen


def _require_references(rewards: Sequence[BuiltInReward], examples: Sequence[Example]) -> None:
    """Refuses a row that no reward can score, since it would be sampled and never learned from."""
    kinds = ((example.conversation, kind_of(example.conversation)) for example in examples)
    unscored = [(row, kind) for row, kind in kinds if not any(reward.applies_to(kind) for reward in rewards)]
    if not unscored:
        return
    (row, kind), names = unscored[0], ", ".join(reward.name for reward in rewards)
    cause = "has no answer to score against" if kind == "none" else f"has an answer that {names} cannot score ({kind})"
    others = f", and nor can {counted(len(unscored) - 1, 'other row')} be scored" if unscored[1:] else ""
    fix = "Add its answer" if kind == "none" else "Leave out --reward-functions"
    raise InputError(f"{row.where} {cause}{others}. {fix}, or give --reward-functions-file or --reward-model.")
