"""Settles what rollouts need before the weights load: the prompts, the rewards, and that all of it fits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...adapters.adapter_file import AdapterFiles
from ...config import TrainConfig
from ...data.batch_sampler import BatchSampler
from ...data.collate import Packing
from ...data.conversation import THINK, Place
from ...data.example import Example, TokenSequence
from ...inference.engine import Engine
from ...inference.planning import InferencePlan
from ...inference.sampler import SamplingParams
from ...kernels.filters import Filters, support_bytes
from ...loader import ModelSpec
from ...memory.footprint import Footprint
from ...memory.planning import MemoryPlan, largest, largest_rows
from ...models.head import Distribution, ScoreHead
from ...models.network import Network
from ...objectives.base import PolicyGradientObjective
from ...system.console import warn
from ..rewards.composite import CompositeReward, choose_rewards
from ..rewards.reward_model import RewardModel
from ..rewards.trial import try_rewards


class Prompt(NamedTuple):
    where: Place
    prompt: TokenSequence
    thinks: bool
    answer_prefix: str  # what the template has written of the answer, which is the mark that opens its reasoning


class RolloutFootprint(Footprint):
    """Adds what the filters need in a pass over sampled answers."""

    def __init__(self, network: Network, filters: Filters) -> None:
        super().__init__(network, is_sampled=True)
        self._logit_copies += 1.5 * filters.truncates + filters.penalizes
        self.support_bytes = support_bytes(network.decoder.embed_tokens.outputs) * filters.truncates  # for a token

    def head_bytes(self, packing: Packing) -> int:
        return super().head_bytes(packing) + 2 * len(packing.labels) * self.support_bytes  # joined, and as MLX's

    def losses_bytes(self, targets: int) -> float:
        return super().losses_bytes(targets) + 2 * targets * self.support_bytes


class RolloutPlan:
    """Holds the prompts, the rewards and the memory plans of a run that samples. A row indexes `examples`."""

    def __init__(
        self,
        config: TrainConfig,
        objective: PolicyGradientObjective,
        spec: ModelSpec,
        network: Network,
        examples: Sequence[Example],
        reward_model: AdapterFiles | None,
        sampler: BatchSampler,
        steps: int,
    ) -> None:
        """Tries the rewards, and refuses rows that cannot fit. `network` is tuned, and need not be evaluated."""
        example_builder, self.config, self.examples = spec.example_builder, config, examples
        self.objective = objective
        self.vocabulary = example_builder.renderer.vocabulary
        filters = Filters(config.top_p, config.top_k, config.min_p, config.repetition_penalty)
        allowed = example_builder.renderer.sampled_tokens(example_builder.capacity.vocabulary)
        self.distribution = Distribution(config.temperature, allowed, filters)
        self.prompts = [_prompt(example, spec, config) for example in examples]
        _check_thinking(examples, self.prompts, spec, config)
        most = config.max_completion_length
        model = RewardModel(reward_model, spec, network, examples, most) if reward_model else None
        self.reward: CompositeReward = choose_rewards(config, example_builder, examples, model)
        row = next((row for row, example in enumerate(examples) if example.conversation.is_answered), 0)
        tried = self.prompts[row]
        try_rewards(
            self.reward,
            example_builder.renderer,
            examples[row],
            tried.thinks,
            tried.answer_prefix,
            config.group_size,
            steps,
        )
        # A copy of whole weights is kept only if the loss needs it. That of adapters is small, and gives a KL curve.
        self.has_reference = bool(objective.beta) or bool(spec.tuning and spec.tuning.kind != "full")

        self._asked = [replace(example, sequences=(own.prompt,)) for example, own in zip(examples, self.prompts)]
        heaviest = largest_rows(self._asked)
        footprint = RolloutFootprint(network, filters)
        # One update's supports are still held while the next one's are drawn.
        footprint.resident += 2 * sampler.batch_size * config.group_size * most * footprint.support_bytes
        crops = (self.prompts[row].prompt.crops for row in heaviest)
        footprint.resident += sampler.batch_size * max(sum(map(footprint.held_bytes, own)) for own in crops)
        footprint.resident += footprint.trained * self.has_reference + (model.own_bytes if model else 0)
        # One answer has to fit. A group that does not is trained in parts, each with the prompt.
        alone = [self.dummy_group(row, 1, most) for row in heaviest]
        self.memory = MemoryPlan(
            footprint, example_builder.image_processor, alone, config, other_work=model.room_for(1) if model else 0
        )
        self._inference = InferencePlan(
            network, example_builder.capacity.context, footprint.resident, config.max_memory_gb
        )
        for row in heaviest:
            self.sampling_params([row])

    def engine_for(self, engine: Engine) -> Engine:
        """Returns the engine to train with, which has the logits that are sampled from, and any value head."""
        width = engine.network.decoder.embed_tokens.inputs
        value_head = ScoreHead(width) if self.objective.needs_values else None
        return replace(engine, distribution=self.distribution, score_head=value_head)

    def sampling_params(self, rows: Sequence[int]) -> tuple[SamplingParams, InferencePlan]:
        """Plans to sample all the answers to these rows at once, if they fit. Sample inside the plan's `enforced`."""
        config, (temperature, allowed, filters) = self.config, self.distribution
        asked = [self.prompts[row] for row in rows for _ in range(config.group_size)]
        params = self._inference.sampling_params(
            asked, config.max_completion_length, len(asked), "a lower --max-completion-length", temperature, filters
        )
        return params._replace(allowed=allowed), self._inference

    def dummy_group(self, row: int, answers: int, tokens: int) -> Example:
        """Returns the row with made-up answers of this many tokens, to measure a group before it exists."""
        return replace(self.examples[row], sequences=self.prompts[row].prompt.dummy_completions(answers, tokens))

    def peak(self, sampler: BatchSampler, steps: int) -> tuple[int, int]:
        """Returns what `MemoryPlan.peak` does, supposing that every answer reaches the limit."""
        config, memory, model = self.config, self.memory, self.reward.model
        scoring = min(model.room_for(config.group_size), memory.room) if model else 0
        peaks, parts = [memory.footprint.resident + scoring], []
        for rows in largest(self._asked, [sampler.update(step) for step in range(1, steps + 1)]):
            groups = [self.dummy_group(row, config.group_size, config.max_completion_length) for row in rows]
            pieces = [
                replace(group, sequences=tuple(run)) for group in groups for run in memory.split_group(group.sequences)
            ]
            split = memory.split(pieces, range(len(pieces)))
            peaks += [self.sampling_params(rows)[1].peak, *map(memory.peak_of, split)]
            parts.append(len(split))
        return max(peaks), max(parts)


def _prompt(example: Example, spec: ModelSpec, config: TrainConfig) -> Prompt:
    """Renders a row's prompt. The model thinks first if told to, or if the row's answer or a starting adapter does."""
    *history, answer = example.conversation.turns
    thinks = config.thinking or answer.thinks or bool(spec.adapter and spec.adapter.metadata.answers_think)
    prompt = spec.example_builder.prompt(history, example.images, thinks)
    ending = spec.example_builder.renderer.vocabulary.decode(prompt.ids[-8:].tolist())
    _, mark, rest = ending.rpartition(spec.example_builder.image_processor.start_of_reasoning)
    return Prompt(example.conversation.where, prompt, thinks, "" if not mark or rest.strip() else mark + rest)


def _check_thinking(
    examples: Sequence[Example], prompts: Sequence[Prompt], spec: ModelSpec, config: TrainConfig
) -> None:
    """Warns if thinking is asked for, by the setting or by a prompt's words, and the template does not give it."""
    renderer, turns = spec.example_builder.renderer, examples[0].conversation.turns[:-1]
    has_switch = renderer.prompt(turns, thinking=True) != renderer.prompt(turns, thinking=False)
    if config.thinking and not has_switch and not prompts[0].answer_prefix:
        warn(
            f"--thinking has no effect, since the chat template of {spec.pretrained.name} has no way to turn thinking "
            "on. Ask for reasoning in the question or in --system, or use a thinking model such as Qwen3.5."
        )
    unthinking = (example.conversation for example, own in zip(examples, prompts) if has_switch and not own.thinks)
    asking = next((row for row in unthinking if any(THINK in turn.text for turn in row.turns[:-1])), None)
    if asking:
        warn(
            f"The prompt of {asking.where} speaks of {THINK}, but the chat template turns thinking off, since the row "
            "has no written reasoning. Give --thinking to let the model reason."
        )
