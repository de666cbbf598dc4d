"""Chooses --max-image-tokens. It starts from the smallest size, and goes up for as long as larger pictures help.

Size is the largest lever on time, and small print is lost without it. The base model's own score does not show which
size a task needs, so a model is first taught the task at the smaller one.
"""

from typing import NamedTuple

from ..config import DEFAULT_MAX_IMAGE_TOKENS
from ..training.setup import Run
from .candidates import MIDDLE_SIZE, shrinks_pictures
from .search import Search
from .trials import LIKELY, Trial

SOLVED, FAILING = 0.95, 0.5  # scores


class Finding(NamedTuple):
    evidence: str
    takes_larger: bool = False
    looks_further: bool = False
    shown: Trial | None = None  # how a model did at the larger size


def choose_size(search: Search) -> None:
    evidence, taught, reference = [], search.run, None  # a trial's run, and how its model does at the size so far
    for size in search.candidates.larger_sizes():
        larger = search.candidates.run(search.settings | {"max_image_tokens": size})
        if isinstance(larger, str):
            finding = Finding(f"{size:,} tokens cannot be used: {larger}")
        elif search.budget.steps_in_time(larger) < min(larger.data.steps, 2 * larger.data.sampler.updates_per_epoch):
            finding = Finding(f"Two epochs at {size:,} tokens would not fit in --max-minutes.")
        else:
            if reference is None and _may_gain(search):
                taught, reference = search.run, search.trial()
            finding = _judge(search, larger, taught, reference)
        evidence.append(finding.evidence)
        if finding.takes_larger:
            search.settings["max_image_tokens"], reference = size, finding.shown
        elif not finding.looks_further:
            break
    reason = " ".join(evidence) or "Every size shows these rows alike."
    search.choose("max_image_tokens", search.settings["max_image_tokens"], reason)


def _may_gain(search: Search) -> bool:
    """To enlarge a picture can help in reading it, but shows nothing new of its class."""
    return not search.has_classes or shrinks_pictures(search.run)


def _judge(search: Search, larger: Run, taught: Run, reference: Trial | None) -> Finding:
    """Compares a larger size with the one so far."""
    run, size = search.run, larger.spec.max_image_tokens
    own, is_shrunk = f"{run.spec.max_image_tokens:,} tokens", shrinks_pictures(run)
    if not _may_gain(search):
        return Finding(f"The pictures keep all their pixels at {own}.")
    probe = search.probe(run) if search.has_classes else None
    best = max((trial.score for trial in (reference, probe) if trial and trial.score is not None), default=None)
    if best is not None and best >= SOLVED:
        return Finding(f"A trial already scores {best:.2f} at {own}.")
    may_be_illegible = best is None or best < FAILING

    evidence = None
    if reference and not reference.is_dropped and (shown := search.rescored(taught, larger, reference)):
        evidence = f"Shown {size:,} tokens in place of {own}, a trial's model has {shown.compared(reference)}."
        if shown.beats(reference, LIKELY):
            return Finding(evidence, takes_larger=True, shown=shown)
    if search.has_classes:  # what a model learned of classes at one size says little of another, but a probe is new
        evidence, sharper = None, search.probe(larger)
        if sharper and (probe := search.probe(run, sharper.rows)):
            evidence = f"At {size:,} tokens in place of {own}, a linear probe has {sharper.compared(probe)}."
            if sharper.beats(probe, LIKELY):
                return Finding(evidence, takes_larger=True)
    if evidence:  # print that is too small at both sizes shows no gain yet
        return Finding(evidence, looks_further=may_be_illegible and shrinks_pictures(larger))

    # With no trial, pictures are not shrunk far, nor at all below the default if the task may need their detail.
    if is_shrunk and size <= (MIDDLE_SIZE if search.has_classes and not may_be_illegible else DEFAULT_MAX_IMAGE_TOKENS):
        return Finding(f"No trial that is worth its time could show that {own} are enough.", takes_larger=True)
    return Finding(f"A trial of {size:,} tokens would cost more than the run.")
