"""Defines what an objective declares and is given, and the parts that several objectives share.

An objective returns sums over one micro-batch. Only the learner divides, by a count over the whole update, so the
result does not depend on how an update is split over micro-batches and ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

import mlx.core as mx
import numpy as np

from ..config import ADAPTER_RATE, DEFAULT_BETA, FULL_RATE, TrainConfig
from ..data.example import Example, TokenSequence
from ..errors import InputError
from ..models.head import Output
from ..options import flag

SAMPLING_SETTINGS = (
    "max_completion_length",
    "thinking",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
)
_empty = partial(np.zeros, 0)


@dataclass
class Rollout:
    """Holds a sampled answer and its reward. The arrays have a value for each sampled token, where one is needed."""

    sequence: TokenSequence  # the prompt, with the answer as its targets
    is_truncated: bool
    reward: float | None = None  # None if no reward applies to it
    advantages: np.ndarray = field(default_factory=_empty)
    old_logprobs: np.ndarray = field(default_factory=_empty)  # under the policy that sampled it
    ref_logprobs: np.ndarray = field(default_factory=_empty)  # under the model that the run started from
    values: np.ndarray = field(default_factory=_empty)  # what the value head expected before each token
    returns: np.ndarray = field(default_factory=_empty)  # what it should have expected


Group = Sequence[Rollout]  # the answers to one prompt
Gather = Callable[[list[float]], list[list[float]]]  # from this rank's numbers to those of every rank


class TeacherOutput(NamedTuple):
    """Holds a teacher's pass over a sequence in a small form, from which its logits are made when needed."""

    columns: tuple[mx.array, ...]  # each has a row for each target. The first is the teacher's hidden states
    logits: Callable[..., mx.array]  # from some rows of each column to (rows, the teacher's vocabulary)


class Datum(NamedTuple):
    """Holds an example, with whatever else its objective needs in order to learn from it."""

    example: Example
    seed: tuple[int, ...] = ()  # for its dropout masks
    ref_logprobs: np.ndarray | None = None  # the summed log-probability of each sequence under the reference model
    rollouts: tuple[Rollout, ...] = ()  # one for each sequence, if they were sampled
    teacher_output: TeacherOutput | None = None  # if the student sampled its answer, with the teacher in memory


class Objective(ABC):
    """Computes a loss. The rest of the package reads these declarations, and never tests an algorithm's name."""

    is_supervised: ClassVar = False  # it learns to write given answers, so the defaults that sft has suit it
    needs_pairs: ClassVar = False  # its rows have a chosen and a rejected answer
    needs_rollouts: ClassVar = False  # its rows are prompts to sample from. Only PolicyGradientObjective sets this
    needs_reference: ClassVar = False  # each `Datum` is to have `ref_logprobs`
    needs_teacher: ClassVar = False  # its rows may lack answers. training/distillation/ fills in `teacher_logprobs`
    fields: ClassVar[tuple[str, ...]] = ()  # columns of the data that it reads from `datum.example.conversation.fields`
    trains_reward_model: ClassVar = False  # the result has a score head, and writes no text
    learning_rates: ClassVar = (ADAPTER_RATE, FULL_RATE)  # the default for adapters, and for full tuning
    default_beta: ClassVar = DEFAULT_BETA
    settings: ClassVar[tuple[str, ...]] = ()  # the fields of TrainConfig that only some objectives read

    metric_names: tuple[str, ...] = ("loss",)  # of what `sums` returns. The first is minimized, and all are logged
    logit_copies = 0.0  # float32 arrays the size of a chunk's logits that its loss holds, if not a cross-entropy's
    passes = 1  # optimizer steps on each batch

    def __init__(self, config: TrainConfig) -> None:
        self.beta = self.default_beta if config.beta is None else config.beta

    @classmethod
    def reads_prompts(cls) -> bool:
        """Tells whether a model writes the answers, so that a row needs none, and needs room for one."""
        return cls.needs_rollouts or cls.needs_teacher

    def count(self, example: Example) -> int:
        """Returns what a row of the data adds to the number that the sums are divided by."""
        return example.targets

    @abstractmethod
    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        """Returns a scalar for each of `metric_names`. `output` holds the datums' sequences, in order.

        `output.losses` has each target's cross-entropy, and `output.map_logits` makes any other loss of the logits.
        """


class PairwiseObjective(Objective):
    """Learns from preference pairs. Each example has two sequences, the chosen and then the rejected."""

    needs_pairs = True
    metric_names = ("loss", "reward_margin", "reward_accuracy")

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        if self.beta == 0 and "beta" in self.settings:
            raise InputError(f"--beta must be above 0 for {config.algorithm}, or no answer would be preferred.")

    def count(self, example: Example) -> int:
        return 1

    @staticmethod
    def sums_of(losses: mx.array, rewards: mx.array) -> list[mx.array]:
        """Sums the pairs' losses (pairs,) and compares their rewards (pairs, 2)."""
        margins = rewards[:, 0] - rewards[:, 1]
        return [losses.sum(), margins.sum(), (margins > 0).sum().astype(mx.float32)]


def sequence_logprobs(output: Output) -> mx.array:
    """Returns the summed log-probability of each sequence's targets, as (sequences,)."""
    return -mx.stack([losses.sum() for losses in output.by_sequence(output.losses)])


def pair_logprobs(output: Output) -> mx.array:
    """Returns the summed log-probabilities of the chosen and the rejected answers, as (pairs, 2)."""
    return sequence_logprobs(output).reshape(-1, 2)


def sigmoid_loss(scores: mx.array) -> mx.array:
    """Maps (pairs, 2) to -log sigmoid(chosen - rejected), as (pairs,)."""
    return mx.logaddexp(0, scores[:, 1] - scores[:, 0])


class PolicyGradientObjective(Objective):
    """Learns from rollouts, by making tokens with a positive advantage more likely and the others less.

    Its sums are over tokens, and are divided by all that the update sampled. training/rl/ makes the rollouts.
    """

    needs_rollouts = True
    needs_values: ClassVar = False  # a value head trains with the policy
    default_passes: ClassVar = 1
    settings: ClassVar[tuple[str, ...]] = (
        *("reward_functions", "reward_functions_file", "reward_model", "reward_weights", "reward_schema"),
        *("beta", "group_size", "epsilon", "epsilon_high", "ppo_epochs", *SAMPLING_SETTINGS),
    )

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        for name in ("fast", "lora_dropout"):
            if getattr(config, name):
                raise InputError(
                    f"--algorithm {config.algorithm} must train the very model that it samples from, and {flag(name)} "
                    "would train another. Drop it."
                )
        self.passes = config.ppo_epochs or self.default_passes
        self._clip_range = 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon)
        self.metric_names += ("clipped_share",) * (self.passes > 1) + ("kl",) * bool(self.beta)

    @property
    def needs_old_logprobs(self) -> bool:
        """Tells whether the rollouts need a forward pass before the first gradient. With one pass, the ratio is 1."""
        return self.passes > 1 or self.needs_values

    def count_rollouts(self, lengths: Sequence[int]) -> int:
        """Returns what the sums are divided by, in place of `count`, from the lengths of all an update's answers."""
        return sum(lengths)

    @abstractmethod
    def trainable_rollouts(self, group: Group) -> list[Rollout]:
        """Returns the rollouts that can give a gradient. The others are never computed."""

    @abstractmethod
    def set_advantages(self, groups: Sequence[Group], gather: Gather) -> None:
        """Fills in the advantages of this rank's rollouts. `gather` serves statistics that span all ranks."""

    def clipped_loss(self, rollouts: Group, output: Output) -> tuple[mx.array, mx.array, list[mx.array]]:
        """Returns -min(r A, clip(r) A) and the ratio r for each token, and any sum to log as `clipped_share`."""
        logprobs, advantages = -output.losses, joined([rollout.advantages for rollout in rollouts])
        old = joined([rollout.old_logprobs for rollout in rollouts]) if self.passes > 1 else mx.stop_gradient(logprobs)
        ratios = mx.exp(logprobs - old)
        unclipped, clipped = ratios * advantages, mx.clip(ratios, *self._clip_range) * advantages
        is_clipped = clipped < unclipped
        logged = [is_clipped.sum().astype(mx.float32)] if self.passes > 1 else []
        return -mx.where(is_clipped, clipped, unclipped), ratios, logged


def rollouts_of(datums: Sequence[Datum]) -> list[Rollout]:
    return [rollout for datum in datums for rollout in datum.rollouts]


def joined(per_token: Sequence[np.ndarray]) -> mx.array:
    """Lays the rollouts' arrays end to end, as their targets lie in a batch."""
    return mx.array(np.concatenate(per_token).astype(np.float32))


def kl_estimate(logprobs: mx.array, ref_logprobs: mx.array) -> mx.array:
    """Estimates the KL divergence from the reference at each sampled token. This is Schulman's k3, never negative."""
    log_ratio = ref_logprobs - logprobs
    return mx.exp(log_ratio) - log_ratio - 1


def are_equal(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) < 2
