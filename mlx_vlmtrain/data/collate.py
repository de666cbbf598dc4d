"""Lay sequences end to end. Nothing is padded, so no pad width exists to go negative."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import mlx.core as mx
import numpy as np

from .example import Expanded, PlacedImage, TokenSequence
from .image_processor import ImageProcessor
from .prefixes import picture_prefix, segments_of

# Where the frozen part of the vision side ends: what a batch carries for each crop.
Cut = Literal["pixels", "tower", "projector"]
# What each layer remembers of some tokens: keys and values, each (tokens, key heads, dim), or a recurrence's state.
KVCache = dict[int, tuple[mx.array, mx.array]]


@dataclass(frozen=True)
class Packing:
    """The indices of a batch, in NumPy, so that it can be measured before any pixel is read."""

    tokens: np.ndarray  # (slots,)
    positions: np.ndarray  # (axes, slots)
    offsets: tuple[int, ...]  # segment i is slots offsets[i] to offsets[i + 1]
    parents: tuple[int | None, ...]  # the segment that each one continues
    images: tuple[PlacedImage, ...]
    image_slots: np.ndarray  # (features,)
    output_slots: np.ndarray  # the slots, in order, whose hidden states are needed
    target_outputs: np.ndarray  # (targets,) indices into output_slots
    labels: np.ndarray  # (targets,)
    target_offsets: tuple[int, ...]  # of each sequence, into labels
    sequence_slots: tuple[np.ndarray, ...]  # the slot of each token of each sequence
    prefixes: tuple[TokenSequence, ...]  # computed already, and so not in the stream
    segment_prefixes: tuple[int | None, ...]  # the one that comes before each segment and its ancestors

    def attention_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of queries, and of keys, of each segment."""
        queries = np.diff(self.offsets)
        keys = queries.copy()
        for segment, (parent, prefix) in enumerate(zip(self.parents, self.segment_prefixes)):
            if parent is not None:
                keys[segment] += keys[parent]
            elif prefix is not None:
                keys[segment] += self.prefixes[prefix].length
        return queries, keys


def pack(
    sequences: Sequence[TokenSequence],
    image_processor: ImageProcessor,
    share_prefixes: bool = False,
    all_slots: bool = False,
    freeze_prefixes: bool = False,
    opening: TokenSequence | None = None,
) -> Packing:
    """A sequence with no targets is a prompt: its last slot is its output.

    What has been computed already is left out: each sequence's frozen prefix, or an `opening` that all begin with.
    """
    frozen = [
        picture_prefix(item, image_processor.closing_tokens) if freeze_prefixes else opening for item in sequences
    ]
    prefixes = {prefix.key: prefix for prefix in frozen if prefix}
    roots = [list(prefixes).index(prefix.key) if prefix else None for prefix in frozen]
    expanded, own_positions = [], []
    for sequence, prefix in zip(sequences, frozen):
        whole, start = sequence.expand(), prefix.length if prefix else 0
        expanded.append(Expanded(*(column[start:] for column in whole)))
        geometries = [image.geometry for image in sequence.images]
        own_positions.append(image_processor.positions(whole.image_index >= 0, geometries)[:, start:])
    # The last target is predicted, but nothing is predicted from it.
    inputs = [
        Expanded(*(column[:-1] for column in item)) if sequence.targets else item
        for sequence, item in zip(sequences, expanded)
    ]
    segments = segments_of(sequences, inputs, share_prefixes, roots)
    offsets = tuple(accumulate((segment.end - segment.start for segment in segments), initial=0))

    sequence_slots = tuple(np.empty(len(item.tokens), np.int32) for item in inputs)
    for segment, offset in zip(segments, offsets):
        for member in segment.members:
            sequence_slots[member][segment.start : segment.end] = offset + np.arange(segment.end - segment.start)

    tokens = np.empty(offsets[-1], np.int32)
    positions = np.empty((image_processor.position_axes, offsets[-1]), np.int32)
    images: dict[int, tuple[PlacedImage, np.ndarray]] = {}  # by first slot, so that a shared image counts once
    predicting = []
    for sequence, whole, item, slots, own in zip(sequences, expanded, inputs, sequence_slots, own_positions):
        tokens[slots] = item.tokens
        positions[:, slots] = own[:, : len(slots)]
        for index, image in enumerate(sequence.images):
            image_slots = slots[item.image_index == index]
            if len(image_slots):  # or it is in a frozen prefix
                images[int(image_slots[0])] = image, image_slots
        predicting.append(slots[whole.is_target[1:]] if sequence.targets else slots[-1:])

    if all_slots:
        output_slots, target_outputs = np.arange(len(tokens)), np.concatenate(predicting)
    else:
        output_slots, target_outputs = np.unique(np.concatenate(predicting), return_inverse=True)
    return Packing(
        tokens=tokens,
        positions=positions,
        offsets=offsets,
        parents=tuple(segment.parent for segment in segments),
        images=tuple(image for image, _ in images.values()),
        image_slots=np.concatenate([np.empty(0, np.int32), *(slots for _, slots in images.values())]),
        output_slots=output_slots,
        target_outputs=target_outputs,
        labels=np.concatenate([item.tokens[item.is_target] for item in expanded]),
        target_offsets=tuple(accumulate((sequence.targets for sequence in sequences), initial=0)),
        sequence_slots=sequence_slots,
        prefixes=tuple(prefixes.values()),
        segment_prefixes=tuple(roots[segment.members[0]] for segment in segments),
    )


class Batch:
    """One flat stream of tokens, and one flat array of image features. A slot is a place in the stream.

    tokens            (slots,) every sequence, end to end, up to the token before its last target
    sequence_offsets  sequence i is tokens[sequence_offsets[i] : sequence_offsets[i + 1]]; where a prefix is shared,
                      these bound the segments, and a sequence is a chain of segments
    positions         (axes, slots)
    image_features    (features, width); None while the projector or tower trains, since the step computes them
    image_offsets     image i is image_features[image_offsets[i] : image_offsets[i + 1]]
    image_rows        (features,) the slot of the stream that each feature belongs in
    target_rows       (targets,) the slots that predict a target
    labels            (targets,) the tokens that they should predict
    target_offsets    sequence i has labels[target_offsets[i] : target_offsets[i + 1]]
    """

    def __init__(self, packing: Packing, crops: Sequence[mx.array], cut: Cut) -> None:
        self.packing, self.cut = packing, cut
        self.kv_caches: list[KVCache] = []  # of packing.prefixes
        self.tokens = mx.array(packing.tokens)
        self.sequence_offsets = packing.offsets
        self.positions = mx.array(packing.positions)
        self.image_offsets = tuple(accumulate((image.geometry.tokens for image in packing.images), initial=0))
        self.image_rows = mx.array(packing.image_slots)
        self.target_rows = mx.array(packing.output_slots[packing.target_outputs])
        self.labels = mx.array(packing.labels)
        self.target_offsets = packing.target_offsets
        self.image_features: mx.array | None = None
        self.unfinished_crops = list(crops)
        if cut == "projector":
            self.image_features = mx.concatenate(list(crops)) if crops else mx.zeros((0, 0))
            self.unfinished_crops = []
