"""report.html: one file that shows how a run went, and opens offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config import usual_settings
from ..data.example import Example
from ..data.image_processor import ImageProcessor
from ..objectives import objective_named
from ..runs.record import RunRecord, read_record
from ..system.console import duration
from ..system.files import PREDICTIONS_FILE, RECORD_FILE, REPORT_FILE, replacing
from .charts import History
from .evaluation import Evaluation
from .html import fragment
from .rewards import reward_figures, sameness_of, samples_of
from .summary import Summary
from .verdict import NAMES, main_score


def write_report(
    folder: Path, evaluation: Evaluation | None, image_processor: ImageProcessor, examples: Sequence[Example] = ()
) -> Path:
    """From the folder's record and metrics. An evaluation's predictions are saved beside it.

    `examples` are the rows that the metrics' sampled answers are to.
    """
    record, history = read_record(folder / RECORD_FILE), History(folder)
    assert record
    summary = Summary(**record.summary)
    page = {
        "name": folder.resolve().name,
        "record": record,
        "summary": summary,
        "history": history,
        "figures": _figures(record, history, evaluation),
        "samples": samples_of(history, examples),
        "sameness": sameness_of(history.groups, record.config["algorithm"]),
        "is_reward_model": objective_named(record.config["algorithm"]).trains_reward_model,
        "settings": _settings(record.config),
    }
    html = fragment("page.jinja", "page", page, evaluation, image_processor)
    with replacing(folder / REPORT_FILE) as scratch:
        scratch.write_text(html, encoding="utf-8")
    if evaluation:  # last, since it tells a rerun that the scores are in
        evaluation.save_predictions(folder / PREDICTIONS_FILE)
    return folder / REPORT_FILE


def _figures(record: RunRecord, history: History, evaluation: Evaluation | None) -> list[tuple[str, str, str]]:
    """The headline: a label, a value and a remark for each."""
    progress, figures = record.progress, []
    if evaluation:
        name = main_score(evaluation.predictions)
        before, after, label = evaluation.base[name], evaluation.tuned[name], NAMES[name]
        figures.append((label[0].upper() + label[1:], f"{after:.0%}", f"from {before:.0%}"))
    losses, seconds, peaks = (history.values(name) for name in ("loss", "seconds", "peak_memory_gb"))
    figures += reward_figures(history, record.config["algorithm"])
    if losses and not history.is_sampled:
        figures.append(("Training loss", f"{losses[-1]:.3f}", f"from {losses[0]:.3f}"))
    if progress and progress.val_loss is not None and not history.is_sampled:
        loss, remark = progress.val_loss, f"best {progress.best_val_loss:.3f} at {progress.best_step:,}"
        if progress.best_val_loss is not None and progress.keeps_best(record.config["early_stopping"], record.status):
            loss, remark = progress.best_val_loss, f"of update {progress.best_step:,}, which is kept"
        figures.append(("Validation loss", f"{loss:.3f}", remark))
    figures.append(("Updates", f"{len(seconds):,}", f"of {record.summary['updates']:,}"))
    if sum(seconds):
        speed = sum(history.values("input_tokens")) / sum(seconds)
        figures.append(("Time in updates", duration(sum(seconds)), f"{speed:,.0f} tokens a second"))
    if peaks:
        predicted = record.summary["peak_memory_gb"]
        figures.append(("Peak memory", f"{max(peaks):.2f} GB", f"{predicted:.2f} GB predicted"))
    return figures


def _settings(config: dict[str, Any]) -> dict[str, list[tuple[str, str]]]:
    defaults = {name: _shown(value) for name, value in usual_settings().items()}
    groups: dict[str, list[tuple[str, str]]] = {"chosen": [], "default": []}
    for name, value in config.items():
        groups["default" if value is None or _shown(value) == defaults.get(name) else "chosen"].append(
            (name, _shown(value))
        )
    return groups


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value)) or None
    return "-" if value is None else str(value)
