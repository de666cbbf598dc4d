"""Reports how a run went: in the `TrainResult` that Python gets, and in report.html, which opens offline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config import usual_settings
from ..data.example import Example
from ..data.image_processor import ImageProcessor
from ..evaluation.held_out import optimism_of
from ..evaluation.scores import main_metric_of
from ..objectives import objective_named
from ..runs.record import CONTINUE, FINAL, RunRecord, read_record
from ..system.console import counted, duration, say, warn
from ..system.files import PREDICTIONS_FILE, RECORD_FILE, REPORT_FILE, replacing
from ..system.macos import gpu_failures_explained
from ..training.callbacks import Callback
from ..training.rl.plan import RolloutPlan
from .auto import AutoReport
from .charts import History
from .comparison import Comparison
from .divergence import diverged_at, divergence_warning
from .evaluation import Evaluation
from .rendering import fragment
from .rewards import reward_headline, reward_warning, samples_of
from .summary import Summary
from .verdict import BASELINE_LABELS, METRIC_LABELS, agreement_of


@dataclass(frozen=True)
class TrainResult:
    """Says how a call of `Trainer.train` ended."""

    output_path: Path
    status: str  # finished, stopped early, or paused
    step: int
    loss: float | None
    val_loss: float | None
    report: Path | None = None
    evaluation: Evaluation | None = field(default=None, repr=False, compare=False)  # if this call scored the report
    skipped: int = 0  # updates that were not applied, for a loss or gradient that was not finite
    reward: float | None = None  # of GRPO and PPO, in the last update
    val_reward: float | None = None
    val_reward_accuracy: float | None = None  # of a reward model
    val_score: float | None = None  # the task's score, if validation takes one
    val_agreement: float | None = None  # the same of a distilled run, which is taken on its teacher's answers
    auto: AutoReport | None = field(default=None, repr=False, compare=False)
    comparison: Comparison | None = field(default=None, repr=False, compare=False)  # with the run that it updates

    @property
    def finished(self) -> bool:
        return self.status in FINAL

    def _metrics(self) -> list[tuple[str, str]]:
        metrics = {"loss": self.loss, "validation loss": self.val_loss, "held-out accuracy": self.val_reward_accuracy}
        metrics |= {"validation score": self.val_score, "agreement with the teacher": self.val_agreement}
        if self.reward is not None:
            metrics = {"reward": self.reward, "validation reward": self.val_reward}
        return [(name, f"{value:.4f}") for name, value in metrics.items() if value is not None]

    def __str__(self) -> str:
        if not (self.step or self.finished):
            return f"Paused before the first update, with the teacher's answers so far stored. {CONTINUE}"
        metrics = "".join(f", {name} {value}" for name, value in self._metrics())
        metrics += f", with {counted(self.skipped, 'update')} skipped as not finite" if self.skipped else ""
        ending = f" The report is {self.report}." if self.report else ""
        ending += "" if self.finished else f" {CONTINUE}"
        if self.evaluation:
            ending = "\n".join([ending, self.evaluation.verdict, *self.evaluation.caveats])
        ending += f"\n{self.auto.closing()}" if self.auto and self.finished else ""
        ending += f"\n{self.comparison.verdict_on_update}" if self.comparison else ""
        return (
            f"{self.status.capitalize()} at update {self.step}{metrics}. The adapter is in {self.output_path}.{ending}"
        )

    def _repr_html_(self) -> str:
        return fragment("run.jinja", "result_cell", self, [(name.capitalize(), x) for name, x in self._metrics()])


class ReportWriter(Callback):
    """Writes report.html however a run ends. The adapter is on disk by then, so a failure here is only a warning."""

    def __init__(self, folder: Path, image_processor: ImageProcessor, rollouts: RolloutPlan | None = None) -> None:
        self._folder, self._image_processor = folder, image_processor
        self._examples = rollouts.examples if rollouts else ()
        self.file = folder / REPORT_FILE

    def on_end(self, status: str) -> None:
        self._write(None)

    def complete(self, score: Callable[[], Evaluation] | None, is_new: bool) -> Evaluation | None:
        """Adds scores to a finished run's report. The report of an earlier call is kept, unless it was cut short."""
        if not is_new:
            if self.file.exists() and (score is None or (self._folder / PREDICTIONS_FILE).exists()):
                return None
            self._write(None)
        if score is None:
            return None
        advice = (
            f"The run in {self._folder} is finished and saved, but its report has no scores. The same command, "
            "without --overwrite, adds them; --report-rows 0 leaves them out."
        )
        try:
            with gpu_failures_explained():
                evaluation = score()
        except KeyboardInterrupt:
            say(advice)
            raise
        except Exception as error:
            warn(f"Scoring the held-out rows failed ({type(error).__name__}: {error}). {advice}")
            return None
        self._write(evaluation)
        if evaluation.uses_images is False:
            warn(evaluation.swap_finding)
        return evaluation

    def _write(self, evaluation: Evaluation | None) -> None:
        try:
            write_report(self._folder, evaluation, self._image_processor, self._examples)
        except Exception as error:
            warn(
                f"{self.file} could not be written ({type(error).__name__}: {error}). The run is not affected. To try "
                "again, repeat the command without --overwrite."
            )


def write_report(
    folder: Path, evaluation: Evaluation | None, image_processor: ImageProcessor, examples: Sequence[Example] = ()
) -> Path:
    """Writes report.html from the folder's record and metrics, and an evaluation's predictions beside it.

    `examples` are the training prompts of an RL run, which the sampled answers in its metrics refer to by index.
    """
    record, history = read_record(folder / RECORD_FILE), History(folder)
    assert record
    summary = Summary(**record.summary)
    diverged = None if history.is_sampled else diverged_at(history.values("loss"))
    page = {
        "name": folder.resolve().name,
        "record": record,
        "summary": summary,
        "history": history,
        "headline": _headline(folder, record, history, evaluation),
        "divergence": divergence_warning(diverged, record.config["learning_rate"]) if diverged else None,
        "auto": AutoReport(record, history) if record.auto else None,
        "samples": samples_of(history, examples),
        "reward_warning": reward_warning(history.groups, record.config["algorithm"]),
        "is_reward_model": objective_named(record.config["algorithm"]).trains_reward_model,
        "settings": _settings(record.config),
    }
    html = fragment("page.jinja", "page", page, evaluation, image_processor)
    with replacing(folder / REPORT_FILE) as scratch:
        scratch.write_text(html, encoding="utf-8")
    if evaluation:  # last, since it tells a rerun that the scores are in
        evaluation.save_predictions(folder / PREDICTIONS_FILE)
    return folder / REPORT_FILE


def _headline(
    folder: Path, record: RunRecord, history: History, evaluation: Evaluation | None
) -> list[tuple[str, str, str]]:
    """Returns the metrics at the top of the report, each as a label, a value and a remark."""
    progress, metrics = record.progress, []
    optimism = optimism_of(folder, record) if evaluation else 0
    if evaluation and not evaluation.is_agreement:
        name = main_metric_of(evaluation.predictions)
        before, after, label = evaluation.base[name], evaluation.tuned[name], METRIC_LABELS[name]
        luck = 0 if evaluation.agreement else optimism  # a student is chosen by its agreement
        metrics.append((label[0].upper() + label[1:], *_without_luck(before, after, -luck if name == "cer" else luck)))
        for baseline, own in evaluation.baselines.items():
            metrics.append((BASELINE_LABELS[baseline].capitalize(), f"{own['exact_match']:.0%}", "on the same rows"))
        if evaluation.teacher:
            metrics.append(("Teacher", f"{evaluation.teacher[name]:.0%}", "on the same rows"))
    if agreement := evaluation if evaluation and evaluation.is_agreement else evaluation and evaluation.agreement:
        before, after = (agreement_of(agreement, variant)[0] for variant in ("base", "tuned"))
        metrics.append(("Agreement with the teacher", *_without_luck(before, after, optimism)))
    losses, seconds, peaks = (history.values(name) for name in ("loss", "seconds", "peak_memory_gb"))
    metrics += reward_headline(history, record.config["algorithm"])
    if losses and not history.is_sampled:
        metrics.append(("Training loss", f"{losses[-1]:.3f}", f"from {losses[0]:.3f}"))
    if progress and progress.val_loss is not None and not history.is_sampled:
        loss, remark = progress.val_loss, f"{progress.best_val_loss:.3f} at the best, {progress.best_step:,}"
        if progress.best_val_loss is not None and progress.keeps_best(record.config["early_stopping"], record.status):
            loss, remark = progress.best_val_loss, f"of update {progress.best_step:,}, which is kept"
        metrics.append(("Validation loss", f"{loss:.3f}", remark))
    metrics.append(("Updates", f"{len(seconds):,}", f"of {record.summary['updates']:,}"))
    if sum(seconds):
        speed = sum(history.values("input_tokens")) / sum(seconds)
        metrics.append(("Time in updates", duration(sum(seconds)), f"{speed:,.0f} tokens a second"))
    if peaks:
        predicted = record.summary["peak_memory_gb"]
        metrics.append(("Peak memory", f"{max(peaks):.2f} GB", f"{predicted:.2f} GB predicted"))
    return metrics


def _without_luck(before: float, after: float, optimism: float) -> tuple[str, str]:
    """Returns a score and its remark, less what it gained because its own rows chose the checkpoint."""
    remark = f"from {before:.0%}" + f"; {after:.0%} on the rows that chose it" * bool(optimism)
    return f"{max(after - optimism, 0):.0%}", remark


def _settings(config: dict[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """Divides the run's settings into those that were chosen and those that were left at their defaults."""
    defaults = {name: _setting_text(value) for name, value in usual_settings().items()}
    groups: dict[str, list[tuple[str, str]]] = {"chosen": [], "default": []}
    for name, value in config.items():
        groups["default" if value is None or _setting_text(value) == defaults.get(name) else "chosen"].append(
            (name, _setting_text(value))
        )
    return groups


def _setting_text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value)) or None
    return "-" if value is None else str(value)
