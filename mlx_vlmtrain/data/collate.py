"""This module packs sequences end to end into one stream of tokens, with no padding.

Tokens that sequences have in common at their start are stored once, and so are computed once.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from .example import ExpandedSequence, PlacedImage, TokenSequence
from .image_processor import ImageProcessor

# The cut is where the frozen part of the vision side ends. A batch carries that stage's output for each crop.
Cut = Literal["pixels", "tower", "projector"]
# This maps each layer to a prefix's keys and values, each (tokens, key heads, dim), or to its recurrent state.
PrefixKVCache = dict[int, tuple[mx.array, mx.array]]
SHORTEST_SHARED = 9  # a shorter prefix would not repay its own attention call


@dataclass(frozen=True)
class Packing:
    """Holds the indices of a batch in NumPy, so that the batch can be measured before any pixel is read."""

    tokens: np.ndarray  # (slots,)
    positions: np.ndarray  # (axes, slots)
    offsets: tuple[int, ...]  # segment i is slots offsets[i] to offsets[i + 1]
    parents: tuple[int | None, ...]  # the segment that each one continues
    images: tuple[PlacedImage, ...]
    image_slots: np.ndarray  # (features,) the slot that each image feature goes in
    output_slots: np.ndarray  # the slots, in order, whose hidden states are needed
    target_outputs: np.ndarray  # (targets,) indices into output_slots
    labels: np.ndarray  # (targets,)
    target_offsets: tuple[int, ...]  # sequence i has labels[target_offsets[i] : target_offsets[i + 1]]
    sequence_slots: tuple[np.ndarray, ...]  # the slot of each token of each sequence
    prefixes: tuple[TokenSequence, ...]  # these have a KV cache, and so are not in the stream
    segment_prefixes: tuple[int | None, ...]  # for each segment, the index of the prefix that its sequences start with
    supports: tuple[np.ndarray, ...] = ()  # the `support` of each sequence, if they have one

    def attention_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many queries and how many keys each segment has, as two (segments,) arrays."""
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
    cached_prefix: TokenSequence | None = None,
) -> Packing:
    """Lays sequences end to end in one stream, and returns the indices that the model and the loss need.

    The stream is made of *segments*, and attention sees only a segment and its ancestors. Without `share_prefixes`,
    each sequence is one segment. With it, a common start is stored once. Take the sequences `p p a X` and `p p b Y Z`,
    where capitals are targets, and `p p` stands for a start that is long enough to share:

                       not shared          shared
        tokens         p p a|p p b Y       p p|a|b Y
        offsets        0, 3, 7             0, 2, 3, 5
        parents        None, None          None, 0, 0
        output_slots   2, 5, 6             2, 3, 4
        labels         X Y Z               X Y Z

    A sequence with no targets is a prompt, whose output is its last slot. `all_slots` makes every slot an output.
    Tokens that have a KV cache already are left out: with `freeze_prefixes` each sequence's `picture_prefix`, and
    otherwise the `cached_prefix` that all sequences start with, if one is given.
    """
    # 1. Find the prefix of each sequence that has a KV cache, and so stays out of the stream.
    closing = image_processor.closing_tokens
    cached = [picture_prefix(sequence, closing) if freeze_prefixes else cached_prefix for sequence in sequences]
    prefixes = {prefix.key: prefix for prefix in cached if prefix}
    roots = [list(prefixes).index(prefix.key) if prefix else None for prefix in cached]

    # 2. Expand the rest. Positions are counted over the whole sequence, so they continue from its prefix.
    uncached, inputs, sequence_positions = [], [], []
    for sequence, prefix in zip(sequences, cached):
        whole, start = sequence.expand(), prefix.length if prefix else 0
        stop = -1 if sequence.targets else None  # the last target is predicted, but nothing is predicted from it
        uncached.append(whole.sliced(start, None))
        inputs.append(whole.sliced(start, stop))
        geometries = [image.geometry for image in sequence.images]
        sequence_positions.append(image_processor.positions(whole.image_index >= 0, geometries)[:, start:stop])

    # 3. Lay the segments end to end, which gives each token a slot. Sequences that share a token share its slot.
    segments = segments_of(sequences, inputs, share_prefixes, roots)
    offsets = tuple(accumulate((segment.end - segment.start for segment in segments), initial=0))
    sequence_slots = tuple(np.empty(len(item.tokens), np.int32) for item in inputs)
    for segment, offset in zip(segments, offsets):
        for member in segment.members:
            sequence_slots[member][segment.start : segment.end] = offset + np.arange(segment.end - segment.start)

    # 4. Scatter each sequence into its slots.
    tokens = np.empty(offsets[-1], np.int32)  # (slots,)
    positions = np.empty((image_processor.position_axes, offsets[-1]), np.int32)  # (axes, slots)
    images: dict[int, tuple[PlacedImage, np.ndarray]] = {}  # by first slot, so that a shared image counts once
    for sequence, item, slots, item_positions in zip(sequences, inputs, sequence_slots, sequence_positions):
        tokens[slots], positions[:, slots] = item.tokens, item_positions
        for index, image in enumerate(sequence.images):
            image_slots = slots[item.image_index == index]
            if len(image_slots):  # an image in a cached prefix has none
                images[int(image_slots[0])] = image, image_slots

    # 5. Find the slot before each target, which predicts it. A shared slot can predict several targets.
    predicting = [
        slots[item.is_target[1:]] if sequence.targets else slots[-1:]
        for sequence, item, slots in zip(sequences, uncached, sequence_slots)
    ]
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
        labels=np.concatenate([item.tokens[item.is_target] for item in uncached]),
        target_offsets=tuple(accumulate((sequence.targets for sequence in sequences), initial=0)),
        sequence_slots=sequence_slots,
        prefixes=tuple(prefixes.values()),
        segment_prefixes=tuple(roots[segment.members[0]] for segment in segments),
        supports=tuple(sequence.support for sequence in sequences if sequence.support is not None),
    )


class Batch:
    """A batch is one flat stream of tokens and one flat array of image features. A slot is a place in the stream.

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
        self.kv_caches: list[PrefixKVCache] = []  # one for each of packing.prefixes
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


class Segment(NamedTuple):
    """A segment holds tokens `start` to `end` of every sequence in `members`, and continues the segment `parent`."""

    members: tuple[int, ...]
    start: int
    end: int
    parent: int | None


def picture_prefix(sequence: TokenSequence, closing_tokens: int) -> TokenSequence | None:
    """Returns the part of a sequence that --fast freezes, or None if no image precedes its first answer.

    That part ends with the last image before the first answer, and includes the tokens that close the image.
    """
    predicting = int(sequence.is_target.argmax()) - 1  # the token that predicts the first target has to be trained
    runs = np.flatnonzero(sequence.ids[: max(predicting, 0)] == sequence.image_token_id)
    if not len(runs):
        return None
    end = min(int(runs[-1]) + 1 + closing_tokens, predicting)
    run_counts = np.cumsum([len(image.geometry.runs) for image in sequence.images])
    images = sequence.images[: np.searchsorted(run_counts, len(runs)) + 1]
    length = end - len(runs) + sum(image.geometry.tokens for image in images)
    return TokenSequence(sequence.ids[:end], sequence.is_target[:end], sequence.image_token_id, images, length, 0)


def segments_of(
    sequences: Sequence[TokenSequence], inputs: Sequence[ExpandedSequence], share: bool, roots: Sequence[Hashable]
) -> list[Segment]:
    """Cuts sequences into a tree of segments, so that a common start is computed once. Parents come first.

    The tree is a trie. Sequences that have reached the same place are grouped by their next `SHORTEST_SHARED` tokens.
    Each group becomes one segment, which runs until two members differ or one ends, and its members are then grouped
    again. For two questions about one image, and one about another:

        0 system message -+- 1 image A -+- 3 first question and answer
                          |             +- 4 second question and answer
                          +- 2 image B, its question and answer

    `roots` names the cached prefix that precedes each sequence, and only sequences with the same root can share.
    Without `share`, each sequence is one segment.
    """
    if not share:
        return [Segment((index,), 0, len(item.tokens), None) for index, item in enumerate(inputs)]
    numbers: dict[Hashable, int] = {}
    keys = []  # (tokens,) for each sequence: what has to be equal for two sequences to share a token
    for sequence, item in zip(sequences, inputs):
        # Placeholders match only if they stand for the same image, so each image gets a negative number of its own.
        image_numbers = [-1 - numbers.setdefault(image.key, len(numbers)) for image in sequence.images]
        image_of_token = np.array([*image_numbers, 0])[item.image_index]  # text has index -1
        keys.append(np.where(item.image_index < 0, item.tokens, image_of_token))

    segments: list[Segment] = []
    trees = ([index for index, other in enumerate(roots) if other == root] for root in dict.fromkeys(roots))
    pending: list[tuple[Sequence[int], int, int | None]] = [(members, 0, None) for members in trees]
    for members, start, parent in pending:  # the list grows as it is walked, breadth first
        branches: dict[bytes, list[int]] = {}
        for member in members:
            if len(keys[member]) > start:
                first_tokens = keys[member][start : start + SHORTEST_SHARED].tobytes()
                branches.setdefault(first_tokens, []).append(member)
        for branch in branches.values():
            shortest = min(len(keys[member]) for member in branch)
            stacked = np.stack([keys[member][start:shortest] for member in branch])  # (members, tokens)
            differing = np.flatnonzero((stacked != stacked[0]).any(axis=0))
            end = start + int(differing[0]) if len(differing) else shortest
            pending.append((branch, end, len(segments)))
            segments.append(Segment(tuple(branch), start, end, parent))
    return segments
