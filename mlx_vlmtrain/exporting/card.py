"""README.md for an export: a Hugging Face model card, from the adapter and its run's record."""

from pathlib import Path
from typing import Any

import yaml

from ..adapters.tuning import Tuning
from ..errors import InputError
from ..models.pretrained.pretrained import Pretrained
from ..system.console import warn
from ..system.files import read_json
from .result import ExportResult

_LIBRARIES = {"peft": "peft", "hf": "transformers", "mlx": "mlx"}
_KINDS = {"lora": "LoRA", "dora": "DoRA", "full": "full tuning"}
_USAGE = {
    "peft": """```python
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

base = AutoModelForImageTextToText.from_pretrained({base!r})
model = PeftModel.from_pretrained(base, {name!r})
processor = AutoProcessor.from_pretrained({name!r})
```""",
    "hf": """```python
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained({name!r})
processor = AutoProcessor.from_pretrained({name!r})
```""",
    "mlx": """```sh
python -m mlx_vlm.generate --model {name!r} --image picture.jpg --prompt 'Describe this.'
```""",
}


def write_card(
    folder: Path, result: ExportResult, pretrained: Pretrained, tuning: Tuning, budget: int | None, adapter: Path
) -> None:
    """`adapter` is the adapter's folder."""
    header: dict[str, Any] = {
        "library_name": _LIBRARIES[result.format],
        "pipeline_tag": "image-text-to-text",
        "tags": ["mlx-vlmtrain", pretrained.model_type],
    }
    if pretrained.revision:  # the Hub refuses a card whose base_model is a path
        header["base_model"] = pretrained.name
    run, outcome = _run_of(adapter)
    settings, summary = run.get("config", {}), run.get("summary", {})
    low_rank = f", rank {tuning.rank}, alpha {tuning.scale * tuning.rank:g}" if tuning.adapted else ""
    facts = {
        "Base model": pretrained.name + (f" at {pretrained.revision}" if pretrained.revision else ""),
        "Method": _KINDS[tuning.kind] + low_rank,
        "Trained whole": ", ".join(tuning.whole) or None,
        "Most tokens for an image": budget,
        "Objective": settings.get("algorithm"),
        "Data": summary.get("data"),
        "Training rows": summary.get("rows"),
        "Validation rows": summary.get("validation_rows"),
        "Batch size": summary.get("batch_size"),
        "Learning rate": settings.get("learning_rate"),
        **outcome,
        "Software": ", ".join(f"{name} {version}" for name, version in run.get("versions", {}).items()) or None,
    }
    rows = [f"| {name} | {_cell(value)} |" for name, value in facts.items() if value is not None]
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {result.path.name}",
        f"This is {result.description}, exported by mlx-vlmtrain. The base model's licence applies to it.",
        "## Use",
        _USAGE[result.format].format(base=pretrained.name, name=result.path.name),
        "## Training",
        "\n".join(["| | |", "|---|---|", *rows]),
        *([f"```sh\n{run['command']}\n```"] if run.get("command") else []),
        "## Export check",
        result.probe_text,
        *result.warnings,
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _run_of(adapter: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The record of the run that holds this adapter, and those of its results that are this adapter's."""
    homes = [adapter]
    if adapter.name == "best":
        homes.append(adapter.parent)
    elif adapter.parent.name == "checkpoints":
        homes.append(adapter.parent.parent)
    home = next((folder for folder in homes if (folder / "run.json").exists()), None)
    if home is None:
        return {}, {}
    try:
        run = read_json(home / "run.json")
    except InputError as error:
        warn(f"The model card leaves out the run's record. {error}")
        return {}, {}
    progress = run.get("progress", {})
    if home == adapter:
        keys = {"Updates": "step", "Last training loss": "loss", "Validation loss": "val_loss"}
    elif adapter.name == "best":
        keys = {"Updates": "best_step", "Validation loss": "best_val_loss"}
    else:
        return run, {"Checkpoint": adapter.name}
    return run, {name: progress.get(key) for name, key in keys.items()}


def _cell(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return " ".join(text.split()).replace("|", r"\|").replace("<", "&lt;")
