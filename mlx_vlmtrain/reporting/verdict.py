"""Says whether the tuning helped, the likeliest cause if it did not, and what to try next."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from ..evaluation.scores import Scores, main_metric_of, paired_differences
from ..spelling import respelled
from ..system.console import counted
from .divergence import diverged_at

FITTED = 0.05  # a training loss below which the rows are learned
BASELINE_LABELS = {"probe": "linear probe", "commonest": "commonest class"}
NEGLIGIBLE = 0.05  # an interval within this much of zero shows that nothing changed, and not that rows are lacking
METRIC_LABELS = {
    "f1": "box F1",
    "field_accuracy": "field accuracy",
    "json_valid": "valid JSON",
    "exact_match": "exact match",
    "cer": "character errors",
}
_AGREEMENT_UNITS = {"f1": "boxes", "field_accuracy": "fields", "exact_match": "whole answers", "cer": "characters"}


class Verdict(NamedTuple):
    outcome: Literal["better", "worse", "same", "unknown"]
    finding: str
    advice: str
    tone: Literal["good", "bad", ""] = ""

    def __str__(self) -> str:
        return respelled(f"{self.finding} {self.advice}".strip())


def gain(name: str, interval: tuple[float, float]) -> tuple[float, float]:
    """Turns the interval of a difference so that above zero is better."""
    return (-interval[1], -interval[0]) if name == "cer" else interval


def verdict_on(scores: Scores, unscored: int, losses: Sequence[float], is_probed: bool = False) -> Verdict:
    """Judges the tuned model against its base, and then against any baseline that beats it."""
    verdict = _against_base(scores, unscored, losses)
    if scores.teacher:
        theirs = scores.teacher[main_metric_of(scores.predictions)]
        verdict = verdict._replace(finding=f"{verdict.finding} Its teacher has {theirs:.0%}.")
    name = max(scores.baselines, key=lambda name: scores.baselines[name]["exact_match"], default=None)
    if name is None or scores.baselines[name]["exact_match"] <= scores.tuned["exact_match"]:
        return verdict
    rows, score = scores.predictions, scores.baselines[name]["exact_match"]
    is_clear = paired_differences(rows, rows, (name, "tuned"))["exact_match"].interval[0] > 0
    winner = "A linear probe on the image features" if name == "probe" else "Always giving the commonest class"
    finding = (
        f"{verdict.finding} {winner} does better, at {score:.0%}{'' if is_clear else ', though that may be luck'}."
    )
    advice = "To start from that probe, train with --probe or --auto." if name == "probe" and not is_probed else ""
    tone = "" if is_clear and verdict.tone == "good" else verdict.tone
    return Verdict(verdict.outcome, finding, f"{advice} {verdict.advice}".strip(), tone)


def verdict_without_adapter(scores: Scores) -> Verdict:
    name, rows = main_metric_of(scores.predictions), counted(len(scores.predictions), "row")
    least, most = scores.tuned["intervals"][name]
    score = f"{scores.tuned[name]:.0%} in {METRIC_LABELS[name]} (95% interval {least:.0%} to {most:.0%})"
    return Verdict("unknown", f"With no adapter, the model has {score} on {rows}.", "")


def agreement_of(scores: Scores, variant: str = "tuned") -> tuple[float, float, float]:
    """Returns the main score as a share, and its interval, for rows whose answers are a teacher's."""
    name, own = main_metric_of(scores.predictions), getattr(scores, variant)
    value, (least, most) = own[name], own["intervals"][name]
    return (max(1 - value, 0), max(1 - most, 0), max(1 - least, 0)) if name == "cer" else (value, least, most)


def agreement_finding(scores: Scores) -> str:
    (after, least, most), unit = agreement_of(scores), _AGREEMENT_UNITS[main_metric_of(scores.predictions)]
    return (
        f"Agreement with the teacher, in {unit}, went from {agreement_of(scores, 'base')[0]:.0%} to {after:.0%} "
        f"(95% interval {least:.0%} to {most:.0%}) on {counted(len(scores.predictions), 'row')}."
    )


def verdict_on_agreement(scores: Scores) -> Verdict:
    """Judges nothing, since a student can agree with its teacher and be as wrong."""
    advice = (
        "The teacher's answers are model-labelled, so this does not say how often it is right. For that, label some "
        "other pictures, and score them with `mlx-vlmtrain evaluate --data`."
    )
    return Verdict("unknown", agreement_finding(scores), advice)


def _against_base(scores: Scores, unscored: int, losses: Sequence[float]) -> Verdict:
    """Judges the tuned model against its base, by the interval of their difference in the main metric.

    `unscored` counts the held-out rows that were not scored, and `losses` are those of the run's updates.
    """
    rows, name = scores.predictions, main_metric_of(scores.predictions)
    differences = paired_differences(rows, rows, ("tuned", "base"))
    low, high = gain(name, differences[name].interval)
    if low <= 0 <= high and "json_valid" in differences and differences["json_valid"].interval[1] < 0:
        name, (low, high) = "json_valid", differences["json_valid"].interval
    least, most = scores.tuned["intervals"][name]
    change = (
        f"{METRIC_LABELS[name]} went from {scores.base[name]:.0%} to {scores.tuned[name]:.0%} "
        f"(95% interval {least:.0%} to {most:.0%}) on {counted(len(rows), 'row')}"
    )
    cause = _likely_cause(scores, name, losses)
    if high < 0:
        advice = cause or "The learning rate may be too high: train again with a lower --learning-rate."
        return Verdict("worse", f"Worse than the base model: {change}.", advice, "bad")
    if low > 0:
        advice = cause or _next_step(scores, name, losses)
        return Verdict("better", f"Better than the base model: {change}.", advice, "" if cause else "good")
    if max(-low, high) < NEGLIGIBLE:
        advice = cause or _next_step(scores, name, losses)
        return Verdict("same", f"No better than the base model: {change}.", advice)
    more = (
        f"`mlx-vlmtrain evaluate` scores all {len(rows) + unscored:,} held-out rows."
        if unscored
        else "To tell, label more pictures, and score them with `mlx-vlmtrain evaluate --data`."
    )
    finding = f"Too few rows to tell whether it is better or worse than the base model: {change}."
    return Verdict("unknown", finding, f"{cause} {more}" if cause else more)


def _likely_cause(scores: Scores, name: str, losses: Sequence[float]) -> str | None:
    """Gives the first cause that the scores and the losses show, with what to try."""
    rows, tuned, base = scores.predictions, scores.tuned, scores.base
    first, last = _first_and_last(losses)
    if last > first or (diverged_at(losses) and _error_rate(scores, name) > NEGLIGIBLE):
        return "The training loss rose, so the rate is likely too high: train again with a lower --learning-rate."
    if tuned["loss"] > base["loss"] and _error_rate(scores, name) >= _error_rate(scores, name, "base"):
        if last < first / 2:
            more = f"{'add' if scores.teacher else 'label'} more pictures like them"
            return f"It learned its training rows, but not these: {more}, or use fewer --epochs."
        return "The held-out loss rose, so the rate is likely too high: train again with a lower --learning-rate."
    if 4 * sum("tuned" in row.truncated for row in rows) > len(rows):
        return "Many answers run on to the limit, so it has likely not trained enough: give more --epochs."
    if tuned.get("json_valid", 1) < max(base.get("json_valid", 0), 0.75):
        return "Many answers are not valid JSON, so it has likely not learned their form: give more --epochs."
    answers, references = Counter(row.answers["tuned"] for row in rows), {row.references[0] for row in rows}
    if len(answers) == 1 and len(references) > 2:
        return "It gives every row the same answer, so it has likely not trained enough: give more --epochs."
    if scores.uses_images is False and len(references) > 1 and _error_rate(scores, name) > NEGLIGIBLE:
        return (
            "Other pictures get much the same scores, so it is likely not using the picture: give more --epochs, or a "
            "larger --max-image-tokens if the details are small."
        )
    return None


def _next_step(scores: Scores, name: str, losses: Sequence[float]) -> str:
    if _error_rate(scores, name) <= NEGLIGIBLE:
        return "Few errors are left: try it on new pictures with `mlx-vlmtrain predict`."
    if losses and _first_and_last(losses)[1] > max(scores.tuned["loss"] / 2, FITTED):
        return "It does not fit even its training rows yet: try more --epochs, or a higher --learning-rate."
    if scores.teacher and _error_rate(scores, name) <= _error_rate(scores, name, "teacher"):
        return "It is as good as its teacher, so the errors that are left likely need a better teacher."
    if scores.teacher:
        return "To come closer to its teacher, give it more pictures. They need no labels."
    return "The errors that are left likely need more labelled pictures; `mlx-vlmtrain audit` finds wrong labels."


def _error_rate(scores: Scores, name: str, variant: str = "tuned") -> float:
    value = float(getattr(scores, variant)[name])
    return value if name == "cer" else 1 - value


def _first_and_last(losses: Sequence[float]) -> tuple[float, float]:
    """Returns the mean loss of the first updates and of the last. One update's loss says little."""
    if len(losses) < 8:
        return 0.0, 0.0
    count = len(losses) // 4
    return fmean(losses[: min(count, 4)]), fmean(losses[-count:])
