"""Tries users' rewards before the weights load, on a row's reference, a stray answer and an empty one."""

from contextlib import suppress
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ...data.example import Example
from ...data.render import Renderer
from ...errors import InputError
from ...system.console import warn
from .base import Answers, Reward, RewardError, TrainerState
from .composite import CompositeReward
from .functions import RewardFunction

STRAY_ANSWER = "I am not sure."  # as sampling gives them: a function has to cope with any text
SHOWN_CHARACTERS = 80


class _Sample(NamedTuple):
    text: str
    tokens: list[int]


def try_rewards(
    composite: CompositeReward,
    renderer: Renderer,
    example: Example,
    thinks: bool,
    answer_prefix: str,
    group_size: int,
    steps: int,
) -> None:
    """Refuses a function that fails, and warns of one that does not prefer the reference.

    `answer_prefix` is what the prompt has written of each answer.
    """
    row, vocabulary = example.conversation, renderer.vocabulary
    written = [[*vocabulary.encode(text).ids, min(renderer.stop_ids)] for text in (STRAY_ANSWER, "")]
    if row.is_answered:  # as the model would write it, which is the template's way
        sequence = renderer.tokenize(renderer.transcripts(row.turns, thinks)[-1], example.images)
        written.insert(0, sequence.ids[sequence.is_target].tolist())
    samples = [_Sample((answer_prefix + vocabulary.decode(tokens[:-1])).strip(), tokens) for tokens in written]

    trainer_state = TrainerState(0, steps, 0.0)

    def scores(reward: Reward, start: int) -> list[float | None]:
        texts, tokens = zip(*islice(cycle(samples), start, start + group_size))
        return list(reward(Answers(example, texts, tokens, trainer_state)))

    paid: dict[Reward, np.ndarray] = {}
    for reward, weight in zip(composite.rewards, composite.weights):
        if reward is composite.model:  # it needs its weights
            continue
        try:
            values = scores(reward, 0)
        except RewardError as fault:
            assert isinstance(reward, RewardFunction)
            raise InputError(
                f"{fault} {reward.what_it_gets(row)} Correct the function: it has to score any text. If it is no "
                "reward, name those that are with --reward-functions."
            ) from fault.__cause__
        with suppress(RewardError):  # smaller groups take more calls, which serve only the comparison
            while row.is_answered and len(values) < len(samples) and not _is_settled(values, weight):
                values += scores(reward, len(values))
        if row.is_answered and weight and values[1:] and None not in values:
            paid[reward] = weight * np.array([*values, values[-1]][: len(samples)])
    for reward, own in paid.items():
        # A penalty may rank the reference last, as one on length does, so long as the sum puts that right.
        is_outweighed = np.ptp(own) and _prefers_reference(np.sum(list(paid.values()), axis=0))
        if isinstance(reward, RewardFunction) and not _prefers_reference(own) and not is_outweighed:
            text = samples[0].text
            shown = text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]} …"
            warn(
                f"The reward {reward.name} scores the reference of {row.where}, {shown!r}, no better than a stray "
                f"answer and an empty one (with its weight, {own[0]:.3g} against {own[1]:.3g} and {own[2]:.3g}). "
                f"{reward.what_it_gets(row)} Check that it reads them so, and that no `except` hides an error. This "
                "is as it should be only if it pays for something other than the right answer, such as a form."
            )


def _is_settled(values: list[float | None], weight: float) -> bool:
    return None in values or (len(values) > 1 and _prefers_reference(weight * np.array(values)))


def _prefers_reference(scores: np.ndarray) -> bool:
    return bool(scores[0] > scores[1:].min())
