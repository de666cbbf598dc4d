"""The distribution that the sampling filters describe, as transformers computes it."""

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

WINDOW = 20


def penalized(logits, earlier, penalty):
    """`logits` (vocabulary,) follow the `earlier` tokens of the answer."""
    recent = torch.tensor([sorted(set(earlier[-WINDOW:]))], dtype=torch.long)  # once each, for the gradient's sake
    return RepetitionPenaltyLogitsProcessor(float(penalty))(recent, logits[None])[0]


def support(logits, top_k=0, top_p=1.0, min_p=0.0, **_):
    """Which tokens are left of `logits` (tokens, vocabulary), which have their temperature already."""
    for warper, value in ((TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p), (MinPLogitsWarper, min_p)):
        logits = warper(value)(None, logits) if value else logits
    return logits.isfinite()
