"""Adds a researcher's own loss terms, which may have trainable parameters, to an objective."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ..adapters.adapter_file import read_part
from ..data.collate import Batch
from ..data.example import Example
from ..errors import InputError
from ..loader import ModelSpec
from ..system.console import warn
from ..system.files import TERMS_FILE


@dataclass(frozen=True)
class RowStates:
    """Holds one row as a loss term sees it, in float32. Of a preference pair, it is the chosen side."""

    tokens: mx.array  # (tokens,) up to the one before the last target
    hidden: mx.array  # (tokens, width) after the decoder's final norm
    target_rows: mx.array  # where a target is predicted; the first has seen the whole prompt and none of the answer
    image_features: mx.array  # (features, width) as they enter the decoder
    image_offsets: tuple[int, ...]  # image i is image_features[image_offsets[i] : image_offsets[i + 1]]
    image_rows: mx.array  # (features,) where each feature stands in `hidden`
    fields: Mapping[str, Any]  # the row's other columns


class LossTerm(nn.Module):
    """Adds `loss_weight` times the mean of its value over the rows of an update that it applies to.

    Its parameters are trained, saved, resumed and kept equal across ranks, as the adapters are.
    """

    fields: tuple[str, ...] = ()
    loss_weight = 1.0

    def build(self, width: int) -> None:
        """Override it to create layers, under the run's seed. `width` is that of the hidden states."""

    def applies_to(self, fields: Mapping[str, Any]) -> bool:
        """Tells whether the term applies to a row. By default it does unless one of `self.fields` is empty."""
        values = [fields.get(name) for name in self.fields]
        return not any(value is None or (hasattr(value, "__len__") and not len(value)) for value in values)

    def __call__(self, row: RowStates) -> mx.array:
        """Returns the term's value for one row, as a scalar."""
        raise InputError(f"{type(self).__name__} needs a __call__(self, row) that returns its loss.")


class LossTerms(nn.Module):
    """Holds a run's terms, each under its class's name in snake case."""

    def __init__(self, terms: Sequence[LossTerm]) -> None:
        super().__init__()
        for term in terms:
            name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(term).__name__).lower().strip("_")
            if name in self:
                raise InputError(f"Two loss terms are of class {type(term).__name__}. Give each a class of its own.")
            self[name] = term

    def start(self, spec: ModelSpec, adapter: Path | None = None) -> None:
        for index, term in enumerate(self.values()):
            mx.random.seed(spec.seed + index)
            term.build(spec.pretrained.width)
        self.set_dtype(mx.float32)
        if adapter:
            self._load(adapter)

    def _load(self, folder: Path) -> None:
        """Loads what an adapter's folder holds of these terms."""
        file = folder / TERMS_FILE
        stored = read_part(file) if self else {}
        for name, term in self.items():
            own = [(key.removeprefix(f"{name}."), value) for key, value in stored.items() if key.startswith(f"{name}.")]
            if own:
                try:
                    term.load_weights(own)
                except ValueError as error:
                    raise InputError(f"{file} does not fit {type(term).__name__}: {error} Rename the class.") from None
            elif tree_flatten(term.parameters()):
                warn(f"{folder} holds no parameters for {type(term).__name__}, so they start afresh.")

    def counts(self, examples: Sequence[Example]) -> list[int]:
        return [sum(term.applies_to(e.conversation.fields) for e in examples) for term in self.values()]

    def describe(self, examples: Sequence[Example]) -> list[Any]:
        """Returns what has to be unchanged for a run with these terms to continue."""
        shapes = [(name, array.shape) for name, array in tree_flatten(self.parameters())]
        weights = [(name, term.loss_weight) for name, term in self.items()]
        read = [name for term in self.values() for name in term.fields]
        return [shapes, weights, [[example.conversation.fields.get(name) for name in read] for example in examples]]

    def sums(self, examples: Sequence[Example], batch: Batch, hidden: mx.array, features: mx.array) -> list[mx.array]:
        """Sums each term over its rows. `hidden` has every slot. A term that applies to no row gives zero."""
        totals = [mx.array(0.0) for _ in self]
        ends = accumulate(len(example.sequences) for example in examples)
        for example, end in zip(examples, ends):
            sequence = end - (2 if example.conversation.rejected else 1)
            fields, row = example.conversation.fields, None
            for index, term in enumerate(self.values()):
                if term.applies_to(fields):
                    row = row or _states(example, sequence, batch, hidden, features)
                    value = term(row)
                    if not isinstance(value, mx.array) or value.size != 1:
                        raise InputError(f"{type(term).__name__} must return an mx.array of one value, not {value!r}.")
                    totals[index] += value.reshape(())
        return totals


def _states(example: Example, sequence: int, batch: Batch, hidden: mx.array, features: mx.array) -> RowStates:
    packing, width = batch.packing, hidden.shape[-1]
    slots = packing.sequence_slots[sequence]
    feature_in_slot = np.full(len(packing.tokens), -1)
    feature_in_slot[packing.image_slots] = np.arange(len(packing.image_slots))
    image_tokens = np.flatnonzero(feature_in_slot[slots] >= 0)  # counted from the row's start
    own = (
        features[mx.array(feature_in_slot[slots[image_tokens]]), :width] if len(image_tokens) else mx.zeros((0, width))
    )
    targets = packing.target_outputs[packing.target_offsets[sequence] : packing.target_offsets[sequence + 1]]
    return RowStates(
        tokens=mx.array(packing.tokens[slots]),
        hidden=hidden[mx.array(slots)].astype(mx.float32),
        target_rows=mx.array(np.searchsorted(slots, targets)),
        image_features=own.astype(mx.float32),
        image_offsets=tuple(accumulate((image.geometry.tokens for image in example.images), initial=0)),
        image_rows=mx.array(image_tokens),
        fields=example.conversation.fields,
    )
