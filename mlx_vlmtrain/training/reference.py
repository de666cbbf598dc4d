"""DPO's reference: the log-probabilities of every pair under a model that does not train, computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import mlx.core as mx
import numpy as np

from .. import device
from ..config import TrainConfig, cache_folder
from ..console import progress
from ..data.example import Example
from ..data.plan import chunks
from ..errors import InputError, RowError
from ..models.checkpoint import Checkpoint
from ..models.feature_store import open_store
from ..models.features import Features
from ..models.head import target_losses
from ..models.loading import load_network, outline
from ..models.network import Network
from .footprint import Footprint
from .memory import MemoryPlan
from .objectives import pair_log_probabilities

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

    checkpoint: Checkpoint
    examples: list[Example]
    memory: MemoryPlan
    config: TrainConfig

    @classmethod
    def prepare(
        cls, config: TrainConfig, policy: Checkpoint, examples: Sequence[Example], in_use: int
    ) -> "OtherReference":
        """`in_use` is the memory that the model in training holds meanwhile."""
        checkpoint = Checkpoint(str(config.reference_model))
        checkpoint.gpu_dtype = config.dtype
        encoder = checkpoint.encoder(
            config.max_seq_length, max(config.max_image_tokens, checkpoint.layout.fewest_image_tokens)
        )
        theirs = []
        for example in examples:
            where = example.conversation.where
            try:
                theirs.append(encoder.encode(example.conversation, {i.source: i.info for i in example.images}).example)
            except RowError as error:
                raise InputError(f"{where}, as --reference-model {checkpoint.name} sees it: {error}") from None
            own, other = _target_tokens(policy, example), _target_tokens(checkpoint, theirs[-1])
            if own != other:
                raise InputError(
                    f"{where}: {policy.name} makes the target tokens {own[:12]} of its answers, and --reference-model "
                    f"{checkpoint.name} makes {other[:12]}. DPO compares their probabilities of the same tokens, so "
                    "use a reference with the same tokenizer and chat template."
                )
        footprint = Footprint(outline(checkpoint, _bits(config, checkpoint)))
        footprint.resident += in_use
        return cls(checkpoint, theirs, MemoryPlan(footprint, checkpoint.layout, theirs, config), config)

    def log_probabilities(self, rows: Sequence[int], interrupted: Callable[[], bool]) -> mx.array:
        """Its weights are in memory only during this call."""
        network = load_network(self.checkpoint, _bits(self.config, self.checkpoint))
        store = open_store(cache_folder(self.config), self.config.cache_size_gb)
        features = Features(self.checkpoint, network, "projector", store)
        return log_probabilities(network, features, self.memory, self.examples, rows, interrupted)


def _bits(config: TrainConfig, checkpoint: Checkpoint) -> int | None:
    return None if checkpoint.quantization() else config.quantization_bits


def _target_tokens(checkpoint: Checkpoint, example: Example) -> list[str | None]:
    vocabulary = checkpoint.renderer.vocabulary
    return [vocabulary.token(i) for sequence in example.sequences for i in sequence.ids[sequence.is_target].tolist()]
