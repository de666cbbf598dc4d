"""Runs the teacher before training, with no student in memory. Each answer goes into the store as it ends."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ...data.batch_sampler import chunks
from ...data.example import TOP_TOKENS, TopLogprobs
from ...inference.engine import Engine
from ...kernels import device
from ...kernels.cross_entropy import CHUNK_TOKENS
from ...kernels.top_logprobs import top_logprobs
from ...loader import load_model
from ...models.feature_store import open_store
from ...runs.record import CONTINUE
from ...system.console import progress, say
from ...system.journal import Journal
from ..distributed import START_PATIENCE, ProcessGroup
from .plan import Request, TeacherPlan, scored_example
from .scoring import teacher_outputs
from .store import TeacherAnswer, opened_store

ROWS_A_ROUND = 64  # of each rank. Its last answers leave the batch nearly empty, so a round is several batches
SENT_AT_ONCE = 64  # stored answers, from the leader to the other ranks


def ask_teacher(plan: TeacherPlan, run_folder: Path, group: ProcessGroup, deadline: float) -> bool:
    """Gives every rank all the teacher's answers, or returns False if `time.monotonic` passes the deadline first.

    The ranks share the work. The leader keeps the store, and its answers count, so that all train on the same.
    """
    with ExitStack() as stack:
        journal = stack.enter_context(opened_store(plan.store_file(run_folder))) if group.is_leader else Journal()
        plan.take_from(journal)
        if group.size > 1:
            _take_from_leader(plan, group)
        if not plan.missing():
            return True
        try:
            return _answer_missing(plan, journal, group, deadline)
        except KeyboardInterrupt:
            if group.is_leader:
                say(f"Stopped with the teacher's answers so far stored. {CONTINUE}")
            raise
        finally:
            gc.collect()  # the teacher's weights have to go before the student's come
            mx.clear_cache()


def _take_from_leader(plan: TeacherPlan, group: ProcessGroup) -> None:
    answers = plan.teacher.answers
    if not group.is_leader:
        answers.clear()
    for keys in chunks([request.key for request in plan.requests.values()], SENT_AT_ONCE):
        sent = {key: answers[key].to_entry() for key in keys if key in answers} if group.is_leader else {}
        answers |= {key: TeacherAnswer.of_entry(entry) for key, entry in group.gather(sent, START_PATIENCE)[0].items()}


def _answer_missing(plan: TeacherPlan, journal: Journal, group: ProcessGroup, deadline: float) -> bool:
    missing = plan.missing()
    engine = load_model(plan.teacher.spec).engine.for_inference(open_store(plan.config))
    with progress(total=len(missing), desc="Teacher", unit="row", smoothing=0, disable=not group.is_leader) as bar:
        for requests in chunks(missing, ROWS_A_ROUND * group.size):
            own: dict[str, Any] = {}
            for request, answer in _answers(engine, plan, requests[group.rank :: group.size]):
                own[request.key] = answer.to_entry()
                journal.put(request.key, own[request.key])
                bar.update()
                if time.monotonic() > deadline:
                    break
            for entries in group.gather(own, START_PATIENCE):
                for key, entry in entries.items():
                    journal.put(key, entry)
                    plan.teacher.answers[key] = TeacherAnswer.of_entry(entry)
                    bar.update(key not in own)
            if group.any(time.monotonic() > deadline):
                break
    return not plan.missing()


def _answers(engine: Engine, plan: TeacherPlan, requests: Sequence[Request]) -> Iterator[tuple[Request, TeacherAnswer]]:
    """Yields each request with its answer, in the order in which they end."""
    if not requests:
        return
    engine.prefetch_images(image for request in requests for image in request.question.images)
    if plan.constraint.choices:
        each = plan.generator.choice_log_probabilities(engine, [request.question for request in requests])
        for request, choices in zip(requests, each, strict=True):
            yield request, TeacherAnswer([], choices=[float(tokens.sum(dtype=float)) for tokens in choices])
        return
    if unanswered := [request for request in requests if not request.given]:
        yield from _written(engine, plan, unanswered)
    if answered := [request for request in requests if request.given]:
        yield from _scored(engine, plan, answered)


def _written(engine: Engine, plan: TeacherPlan, requests: Sequence[Request]) -> Iterator[tuple[Request, TeacherAnswer]]:
    """Has it write its likeliest answers. The sampler keeps the top tokens on the way, which spares a second pass."""
    builder, questions = plan.teacher.builder, [request.question for request in requests]
    allowed = builder.renderer.sampled_tokens(builder.capacity.vocabulary)  # an image token could not be trained
    tops: defaultdict[int, list[TopLogprobs]] = defaultdict(list)
    for done in plan.generator.completions(
        engine, questions, allowed=allowed, on_top=lambda row, top: tops[row].append(top)
    ):
        yield requests[done.prompt], TeacherAnswer(done.tokens, TopLogprobs.joined(tops.pop(done.prompt)))


def _scored(engine: Engine, plan: TeacherPlan, requests: Sequence[Request]) -> Iterator[tuple[Request, TeacherAnswer]]:
    """Takes its top tokens along the rows' own answers."""
    outputs = teacher_outputs(engine, plan.generator, [scored_example(request) for request in requests])
    for request, output in zip(requests, outputs, strict=True):
        parts = []
        for start in range(0, len(request.given), CHUNK_TOKENS):
            with device.gradient_free():
                logits = output.logits(*(column[start : start + CHUNK_TOKENS] for column in output.columns))
            parts.append(TopLogprobs(*map(np.array, top_logprobs(logits, TOP_TOKENS))))
        yield request, TeacherAnswer(list(request.given), TopLogprobs.joined(parts))
