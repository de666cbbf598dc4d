"""Scores answers with a reward model. It gets text and pictures, so it need share nothing with the policy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...adapters.adapter_file import AdapterFiles
from ...adapters.tuning import base_tensors
from ...data.collate import pack
from ...data.conversation import NO_ANSWER, Turn
from ...data.example import Example, PlacedImage, TokenSequence
from ...data.example_builder import ExampleBuilder
from ...data.tokens import GUARD
from ...errors import BaseModelError, InputError, RowError
from ...inference.engine import Engine
from ...inference.generator import reward_scores
from ...loader import ModelSpec, build_lazy, describe, load_model
from ...memory.footprint import Footprint
from ...memory.planning import largest_rows
from ...models.network import Network
from ...models.tensors import Tensors
from .base import Answers


class RewardModel:
    """Acts as one of a run's rewards. Making one checks every prompt against it, and needs no weights."""

    name = "reward_model"

    def __init__(
        self, files: AdapterFiles, policy: ModelSpec, network: Network, examples: Sequence[Example], reserved: int
    ) -> None:
        """`network` is the policy's, which need not be evaluated. `reserved` is the most tokens in an answer."""
        if not files.metadata.is_reward_model:
            raise InputError(
                f"--reward-model {files.folder} is not a reward model. Train one on preference pairs with "
                "--algorithm reward, and give that run's folder."
            )
        try:
            self.spec = describe(None, files, dtype=policy.metadata.dtype)
        except BaseModelError as error:
            raise InputError(
                f"The base of --reward-model {files.folder} cannot be opened. {error.cause} If it has moved, correct "
                f"base_model in {files.config_file}."
            ) from None
        self._shares_base = self.spec.shares_base_with(policy)
        own = build_lazy(self.spec)
        self._footprint = Footprint(own)
        self.shared_bytes = sum(tensor.nbytes for tensor in self._shared(network, own).values())
        self.own_bytes = self._footprint.weights - self.shared_bytes
        # The pictures' sizes are settled now, so that a long answer is not judged on a smaller picture.
        self._prompts = {example: self._seen(example, reserved) for example in examples}
        seen = list(self._prompts.values())
        self._longest = [seen[row].sequences[0] for row in largest_rows(seen)]
        self._reserved = reserved
        self._engine: Engine | None = None
        self._room = 0

    def room_for(self, answers: int) -> int:
        """Returns the bytes that scoring so many of the longest answers in one pass needs."""
        image_processor, needs = self.spec.pretrained.image_processor, []
        for prompt in self._longest:
            group = [answer.for_scoring() for answer in prompt.dummy_completions(answers, self._reserved)]
            needs.append(self._footprint.inference_bytes(pack(group, image_processor, share_prefixes=True)))
        return max(needs)

    def load(self, policy: Engine, room: int) -> None:
        loaded = self._shared(policy.network, build_lazy(self.spec))
        self._engine, self._room = load_model(self.spec, loaded).engine.for_inference(policy.store), room

    def unload(self) -> None:
        self._engine = None

    def __call__(self, answers: Answers) -> list[float | None]:
        """Returns each answer's score, or None if the template cannot write it or the context cannot hold it."""
        assert self._engine
        seen, example_builder = self._prompts[answers.example], self.spec.example_builder
        replies = [reply.replace(GUARD, "") for reply in answers.replies]
        sequences = {}
        for reply in dict.fromkeys(replies):
            with suppress(RowError):
                sequences[reply] = _answered(example_builder, seen.conversation.turns[:-1], seen.images, reply)
        readable = {reply: item for reply, item in sequences.items() if item.length <= example_builder.capacity.context}
        scores = reward_scores(self._engine, self._footprint, self._room, list(readable.values())) if readable else []
        return list(map(dict(zip(readable, scores)).get, replies))

    def _shared(self, policy: Network, own: Network) -> Tensors:
        if not self._shares_base:
            return {}
        wanted = base_tensors(own)
        at_hand = base_tensors(policy).items()
        return {name: x for name, x in at_hand if name in wanted and x.shape == wanted[name].shape}

    def _seen(self, example: Example, reserved: int) -> Example:
        row, system = example.conversation, self.spec.metadata.usual_system
        turns = [replace(turn, context_only=True) for turn in row.turns[:-1]]
        if system and turns[0].role != "system":
            turns.insert(0, Turn("system", (system,)))
        asked = replace(row, turns=(*turns, NO_ANSWER), annotation=None)
        try:
            infos = {image.source: image.info for image in example.images}
            return self.spec.example_builder.encode(asked, infos, reserved).example
        except RowError as error:
            fixes = {  # this run's --max-seq-length does not reach it
                "too long": "shorten the row, or train the reward model again with a higher limit",
                "past the context": "shorten the row, or use a reward model with a longer context",
            }
            shorter = f"lower --max-completion-length, which takes {reserved} of them, "
            fix = shorter + fixes[error.kind] if error.kind in fixes else error.fix
            raise InputError(
                f"{row.where}, as --reward-model sees it, with the settings that it was trained with: {error.cause}. "
                f"Fix: {fix}."
            ) from None


def _answered(
    example_builder: ExampleBuilder, turns: Sequence[Turn], images: Sequence[PlacedImage], reply: str
) -> TokenSequence:
    (transcript,) = example_builder.renderer.transcripts((*turns, Turn("assistant", (reply,))))
    return example_builder.renderer.tokenize(transcript, images)
