"""DPO's reference: the log-probabilities of every pair under a model that does not train, computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import mlx.core as mx
import numpy as np

from ...config import TrainConfig, cache_folder
from ...data.example import Example
from ...data.plan import chunks
from ...errors import InputError, RowError
from ...kernels import device
from ...models.feature_store import open_store
from ...models.features import Features
from ...models.head import target_losses
from ...models.network import Network
from ...models.pretrained.pretrained import Pretrained
from ...models.pretrained.weights import load_network, outline
from ...system.console import progress
from ..memory.footprint import Footprint
from ..memory.planning import MemoryPlan
from .objective import pair_log_probabilities

PAIRS_AT_ONCE = 8


def log_probabilities(
    network: Network,
    features: Features,
    memory: MemoryPlan,
    examples: Sequence[Example],
    rows: Sequence[int],
    interrupted: Callable[[], bool],
) -> mx.array:
    """(examples, 2), with zeros outside `rows`."""
    table = np.zeros((len(examples), 2), np.float32)
    network.eval()
    with progress(total=len(rows), desc="Reference", unit="pair", leave=False) as bar:
        for part in chain.from_iterable(memory.split(examples, group) for group in chunks(rows, PAIRS_AT_ONCE)):
            if interrupted():
                break
            batch = features.batch(part.packing)
            with device.gradient_free():
                losses = target_losses(network.head, network(batch), batch)
            table[part.rows] = np.array(pair_log_probabilities(losses, part.packing.target_offsets))
            bar.update(len(part.rows))
    return mx.array(table)


@dataclass(frozen=True)
class OtherReference:
    """A second checkpoint, which sees the same pairs through its own template and preprocessing."""

    pretrained: Pretrained
    examples: list[Example]
    memory: MemoryPlan
    config: TrainConfig

    @classmethod
    def prepare(
        cls, config: TrainConfig, policy: Pretrained, examples: Sequence[Example], in_use: int
    ) -> "OtherReference":
        """`in_use` is the memory that the model in training holds meanwhile."""
        pretrained = Pretrained(str(config.reference_model))
        pretrained.gpu_dtype = config.dtype
        encoder = pretrained.encoder(
            config.max_seq_length, max(config.max_image_tokens, pretrained.imaging.fewest_image_tokens)
        )
        theirs = []
        for example in examples:
            where = example.conversation.where
            try:
                theirs.append(encoder.encode(example.conversation, {i.source: i.info for i in example.images}).example)
            except RowError as error:
                raise InputError(f"{where}, as --reference-model {pretrained.name} sees it: {error}") from None
            own, other = _target_tokens(policy, example), _target_tokens(pretrained, theirs[-1])
            if own != other:
                raise InputError(
                    f"{where}: {policy.name} makes the target tokens {own[:12]} of its answers, and --reference-model "
                    f"{pretrained.name} makes {other[:12]}. DPO compares their probabilities of the same tokens, so "
                    "use a reference with the same tokenizer and chat template."
                )
        footprint = Footprint(outline(pretrained, _bits(config, pretrained)))
        footprint.resident += in_use
        return cls(pretrained, theirs, MemoryPlan(footprint, pretrained.imaging, theirs, config), config)

    def log_probabilities(self, rows: Sequence[int], interrupted: Callable[[], bool]) -> mx.array:
        """Its weights are in memory only during this call."""
        network = load_network(self.pretrained, _bits(self.config, self.pretrained))
        store = open_store(cache_folder(self.config), self.config.cache_size_gb)
        features = Features(self.pretrained, network, "projector", store)
        return log_probabilities(network, features, self.memory, self.examples, rows, interrupted)


def _bits(config: TrainConfig, pretrained: Pretrained) -> int | None:
    return None if pretrained.quantization() else config.quantization_bits


def _target_tokens(pretrained: Pretrained, example: Example) -> list[str | None]:
    vocabulary = pretrained.renderer.vocabulary
    return [vocabulary.token(i) for sequence in example.sequences for i in sequence.ids[sequence.is_target].tolist()]
