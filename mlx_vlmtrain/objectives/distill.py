"""Distillation makes the student's distribution over each token of an answer like the teacher's.

    m = beta * teacher + (1 - beta) * student
    loss = the mean, over the update's target tokens, of beta * KL(teacher || m) + (1 - beta) * KL(student || m)

That is the generalized Jensen-Shannon divergence. As in TRL, beta 0 stands for KL(teacher || student), with which the
student covers all that the teacher might say, and beta 1 for KL(student || teacher), with which it keeps to the likely.

A teacher that has run before training leaves only its top tokens. All the others then count as one outcome, on both
sides. That never overstates the divergence, and still draws the student's probability away from them. To renormalize
over the top tokens would leave it free to put nearly all of its probability elsewhere.

Hinton, Vinyals and Dean (2015), "Distilling the Knowledge in a Neural Network", arXiv:1503.02531.
Agarwal et al. (2024), "On-Policy Distillation of Language Models", arXiv:2306.13649.
"""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..data.example import TopLogprobs
from ..errors import InputError
from ..kernels.top_logprobs import logprobs_with_rest
from ..models.head import Output
from .base import SAMPLING_SETTINGS, Datum, Objective, TeacherOutput

IMPOSSIBLE = -30.0  # stands for log 0, as of a token that a schema forbids, where the reverse KL would be infinite


class DistillationLoss(Objective):
    is_supervised = needs_teacher = True
    default_beta = 0.0  # the others give little gradient to a token that the student has yet to consider
    settings = (
        *("teacher", "teacher_max_image_tokens", "teacher_quantization_bits", "json_schema", "choices", "lmbda"),
        *("beta", "metric_for_best_model", *SAMPLING_SETTINGS),
    )

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        if self.beta > 1:
            raise InputError(f"--beta is {self.beta:g}, but for {config.algorithm} it is a share. Give 0 to 1.")
        self.logit_copies = (17 if 0 < self.beta < 1 else 12) if config.lmbda else 4.6

    def sums(self, datums: Sequence[Datum], output: Output) -> list[mx.array]:
        if live := [datum.teacher_output for datum in datums if datum.teacher_output]:
            return [self._against_logits(live, output).sum()]
        if any(datum.example.teacher_logprobs for datum in datums):
            return [self._against_top_tokens(datums, output).sum()]
        return [output.losses.sum()]

    def _against_logits(self, teacher: Sequence[TeacherOutput], output: Output) -> mx.array:
        """Returns each target's divergence over the whole vocabulary. Both models' logits come a chunk at a time."""

        def divergence(logits: mx.array, *columns: mx.array) -> mx.array:
            theirs = teacher[0].logits(*columns)  # (chunk, the teacher's vocabulary)
            shared = min(logits.shape[-1], theirs.shape[-1])  # one table of tokens may be padded further
            return generalized_jsd(_log_softmax(logits[:, :shared]), _log_softmax(theirs[:, :shared]), self.beta)

        columns = [mx.concatenate(list(parts)) for parts in zip(*(own.columns for own in teacher))]
        return output.map_logits(divergence, *columns)

    def _against_top_tokens(self, datums: Sequence[Datum], output: Output) -> mx.array:
        """Returns each target's divergence over the teacher's top tokens and the rest."""

        def divergence(logits: mx.array, tokens: mx.array, teacher: mx.array, is_text: mx.array) -> mx.array:
            student = logprobs_with_rest(logits, tokens, IMPOSSIBLE)  # (chunk, top tokens + 1), as `teacher` is
            return mx.where(is_text, -student[:, 0], generalized_jsd(student, teacher, self.beta))

        # A row for which the teacher has no probabilities is learned as text, by its cross-entropy.
        examples = [datum.example for datum in datums]
        tops = [own.teacher_logprobs or TopLogprobs.sure_of(own.sequences[0].target_ids) for own in examples]
        is_text = np.repeat([not own.teacher_logprobs for own in examples], [own.targets for own in examples])
        return output.map_logits(divergence, *map(mx.array, (*TopLogprobs.joined(tops), is_text)))


def generalized_jsd(student: mx.array, teacher: mx.array, beta: float) -> mx.array:
    """Maps two sets of log-probabilities (tokens, outcomes) to their divergences (tokens,).

    mlx-lm's `js_div_loss` has no beta, and on Metal its `kl_div_loss` has no gradient for the reverse KL.
    """
    teacher = mx.where(teacher == -mx.inf, IMPOSSIBLE, teacher)
    if beta == 0:
        return _mean_under(teacher, teacher - student)
    # Probabilities sum to 1, so the gradient through these logarithms is 0. To say so spares many arrays of this size.
    fixed = mx.stop_gradient(student)
    if beta == 1:
        return _mean_under(student, fixed - teacher)
    mixture = mx.logaddexp(teacher + math.log(beta), fixed + math.log1p(-beta))
    return beta * _mean_under(teacher, teacher - mixture) + (1 - beta) * _mean_under(student, fixed - mixture)


def _mean_under(logprobs: mx.array, values: mx.array) -> mx.array:
    return (mx.exp(logprobs) * values).sum(axis=-1)


def _log_softmax(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


OBJECTIVE = DistillationLoss
