"""Chooses --max-image-tokens. It starts from the smallest size, and goes up for as long as larger pictures help.

Size is the largest lever on time, and small print is lost without it. The base model's own score does not show which
size a task needs, so a model is first taught the task at the smaller one.
"""

from typing import NamedTuple

from ..config import DEFAULT_MAX_IMAGE_TOKENS
from ..training.setup import Run
from .candidates import MIDDLE_SIZE, shrinks_pictures
from .search import Search
from .trials import LIKELY

SOLVED, FAILING = 0.95, 0.5  # scores


class Finding(NamedTuple):
    evidence: str
    takes_larger: bool = False
    looks_further: bool = False


def choose_size(search: Search) -> None:
    evidence = []
    for size in search.candidates.larger_sizes():
        larger = search.candidates.run(search.settings | {"max_image_tokens": size})
        if isinstance(larger, str):
            finding = Finding(f"{size:,} tokens cannot be used: {larger}")
        elif search.budget.steps_in_time(larger) < min(larger.data.steps, 2 * larger.data.sampler.updates_per_epoch):
            finding = Finding(f"Two epochs at {size:,} tokens would not fit in --max-minutes.")
        else:
            finding = _judge(search, larger)
        evidence.append(finding.evidence)
        if finding.takes_larger:
            search.settings["max_image_tokens"] = size
        elif not finding.looks_further:
            break
    reason = " ".join(evidence) or "Every size shows these rows alike."
    search.choose("max_image_tokens", search.settings["max_image_tokens"], reason)


def _judge(search: Search, larger: Run) -> Finding:
    """Compares a larger size with the one so far."""
    run, size = search.run, larger.spec.max_image_tokens
    own, is_shrunk = f"{run.spec.max_image_tokens:,} tokens", shrinks_pictures(run)
    if search.has_classes and not is_shrunk:  # to enlarge a picture can help in reading it, but shows nothing new
        return Finding(f"The pictures keep all their pixels at {own}.")
    reference, probe = search.trial(), search.probe(run) if search.has_classes else None
    best = max((trial.score for trial in (reference, probe) if trial and trial.score is not None), default=None)
    if best is not None and best >= SOLVED:
        return Finding(f"A trial already scores {best:.2f} at {own}.")
    may_be_illegible = best is None or best < FAILING

    evidence = None
    if reference and not reference.is_dropped and (shown := search.rescored(larger)):
        evidence = f"Shown {size:,} tokens in place of {own}, a trial's model has {shown.compared(reference)}."
        if shown.beats(reference, LIKELY):
            return Finding(evidence, takes_larger=True)
    if search.has_classes:  # what a model learned of classes at one size says little of another, but a probe is new
        evidence, sharper = None, search.probe(larger)
        if sharper and (probe := search.probe(run, sharper.rows)):
            evidence = f"At {size:,} tokens in place of {own}, a linear probe has {sharper.compared(probe)}."
            if sharper.beats(probe, LIKELY):
                return Finding(evidence, takes_larger=True)
    if evidence:  # print that is too small at both sizes shows no gain yet
        return Finding(evidence, looks_further=may_be_illegible and shrinks_pictures(larger))

    # With no trial, pictures are not shrunk far, nor at all below the default if the task may need their detail.
    if is_shrunk and size <= (DEFAULT_MAX_IMAGE_TOKENS if may_be_illegible else MIDDLE_SIZE):
        return Finding(f"No trial that is worth its time could show that {own} are enough.", takes_larger=True)
    return Finding(f"A trial of {size:,} tokens would cost more than the run.")
