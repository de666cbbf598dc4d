"""Runs a teacher along answers that it did not write: a row's own, or the student's samples."""

from collections.abc import Iterator, Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...data.example import Example, TokenSequence
from ...inference.constraints import Grammar
from ...inference.engine import Engine
from ...inference.generator import Generator
from ...inference.planning import InferencePlan
from ...inference.sampler import require_finite
from ...kernels.filters import unpacked
from ...objectives.base import TeacherOutput


def teacher_outputs(engine: Engine, generator: Generator, examples: Sequence[Example]) -> Iterator[TeacherOutput]:
    """Yields the teacher's output for each example, which has one sequence. Under a schema, so are its logits."""
    memory, logits = InferencePlan.now(engine, generator.max_memory_gb), partial(_logits, engine.network.head)
    sequences = (example.sequences[0] for example in examples)
    with memory.enforced():
        for output in engine.infer(map(engine.pack, memory.split(examples))):
            require_finite(float(output.predicting.abs().max()), engine.network)
            for hidden, sequence in zip(output.by_sequence(output.predicting), sequences):
                masks = [_allowed_along(generator, generator.grammar, sequence)] if generator.grammar else []
                yield TeacherOutput((hidden, *masks), logits)


def _logits(head: nn.Module, hidden: mx.array, allowed: mx.array | None = None) -> mx.array:
    logits = head(hidden)
    return logits if allowed is None else mx.where(unpacked(allowed, logits.shape[-1]), logits, -mx.inf)


def _allowed_along(generator: Generator, grammar: Grammar, sequence: TokenSequence) -> mx.array:
    """Returns a bit for each token that the schema allows in place of each target, as (targets, vocabulary / 8).

    A row's own answer can be valid and still leave the grammar, as by another order of keys. Any token may follow that.
    """
    state, rows = grammar.grammar_state(generator.thinks(sequence.prompt)), list[np.ndarray]()
    for token in sequence.target_ids:
        (allowed,) = grammar.allowed([state])
        if not allowed[token]:
            rows += [np.packbits(np.ones_like(allowed))] * (sequence.targets - len(rows))
            break
        rows.append(np.packbits(allowed))
        state.advance(token)
    return mx.array(np.stack(rows))
