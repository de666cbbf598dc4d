"""This module writes an export's README.md: a Hugging Face model card, made from the adapter and its run's record."""

import html
import re
from pathlib import Path
from typing import Any

import yaml

from ..adapters.tuning import Tuning
from ..runs.adapters import run_of
from ..runs.record import FINAL, RunRecord
from ..system.files import BEST_FOLDER
from .format import ExportFormat
from .probe import ExportResult

_KINDS = {"lora": "LoRA", "dora": "DoRA", "full": "full tuning"}
_DISTILLED = (
    "Rows with no answer were model-labelled by the teacher, whose licence may apply too. A loss tells how far this "
    "model is from the teacher, and not how often it is right."
)


def card(result: ExportResult, export: ExportFormat, tuning: Tuning, published_as: str | None = None) -> str:
    """Returns the model card. One that is published leaves out what comes from the user's rows or names their disk."""
    pretrained, files, is_private = export.pretrained, export.files, published_as is None
    base = pretrained.name if is_private else pretrained.public_name
    header: dict[str, Any] = {
        "library_name": export.library,
        "pipeline_tag": "image-text-to-text",
        "tags": ["mlx-vlmtrain", pretrained.model_type],
    }
    if pretrained.revision:  # the Hub refuses a card whose base_model is a path
        header["base_model"] = pretrained.name
    adapter = files.folder.resolve()
    home, run = run_of(adapter) or (adapter, RunRecord("finished"))
    settings, summary = run.config, run.summary
    low_rank = f", rank {tuning.rank}, alpha {tuning.scale * tuning.rank:g}" if tuning.adapted else ""
    qat, teacher = tuning.qat, summary.get("teacher", {}).get("name" if is_private else "public_name")
    facts = {
        "Base model": base + (f" at {pretrained.revision}" if pretrained.revision else ""),
        "Method": _KINDS[tuning.kind] + low_rank,
        "Quantization-aware training": qat and f"MLX {qat.mode}, {qat.bits} bits, groups of {qat.group_size}",
        "Trained whole": ", ".join(tuning.whole) or None,
        "Most tokens for an image": files.metadata.max_image_tokens,
        "Frames from a second of video": files.metadata.video_fps,
        "Most tokens for a video": files.metadata.max_video_tokens if summary.get("videos") else None,
        "Prompt": files.metadata.prompt or (files.metadata.question if is_private else None),
        "System message": (files.metadata.usual_system if is_private else files.metadata.system) or None,
        "Objective": settings.get("algorithm"),
        "Teacher": teacher,
        "Data": summary.get("data") if is_private else None,
        "Training rows": summary.get("rows"),
        "Validation rows": summary.get("validation_rows"),
        "Batch size": summary.get("batch_size"),
        "Learning rate": settings.get("learning_rate"),
        "Status of the run": None if run.status in FINAL else run.status,
        **(_results(adapter, home, run) if run.identity and (run.status != "failed" or adapter != home) else {}),
        "Software": ", ".join(f"{name} {version}" for name, version in run.versions.items()) or None,
    }
    lines = [f"| {name} | {_cell(value)} |" for name, value in facts.items() if value is not None]
    name = published_as or result.path.name
    ollama = [
        f"Or in its folder, with Ollama {export.ollama_versions}:",
        _code("sh", "ollama create tuned -f Modelfile"),
    ]
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_cell(name)}",
        f"This is {result.description}, exported by mlx-vlmtrain. The base model's licence applies to it.",
        "## Use",
        _code(export.language, export.usage(name, base)),
        *(ollama if export.ollama_versions else ()),
        "## Training",
        "\n".join(["| | |", "|---|---|", *lines]),
        *([_DISTILLED] if teacher else []),
        *([_code("sh", run.command)] if run.command and is_private else []),
        "## Export check",
        *filter(None, [result.remark]),
        result.probe_text,
        *(result.warnings if is_private else ()),
    ]
    return "\n\n".join(sections) + "\n"


def _results(adapter: Path, home: Path, run: RunRecord) -> dict[str, Any]:
    """Returns those results of the run in `home` that belong to this adapter, which may be one of its checkpoints."""
    progress = run.progress
    if adapter not in (home, home / BEST_FOLDER):
        return {"Checkpoint": adapter.name}
    if progress is None:
        return {}
    if adapter != home or progress.keeps_best(run.config.get("early_stopping"), run.status):
        return {"Updates": progress.best_step, "Validation loss": progress.best_val_loss}
    return {"Updates": progress.step, "Last training loss": progress.loss, "Validation loss": progress.val_loss}


def _code(language: str, text: str) -> str:
    """Returns a code block whose fence is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _cell(value: object) -> str:
    """Returns a value on one line, with all that Markdown would take for markup escaped."""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[\\|`*\[\]]|(?<!\w)_|_(?!\w)", r"\\\g<0>", html.escape(text, quote=False))
