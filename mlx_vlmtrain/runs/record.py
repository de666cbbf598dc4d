"""Reads and writes run.json, which says what a run is, how far it has come, and how it ended."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..migrations import data_of_old_record, with_first_defaults
from ..sources import DataSource
from ..system.files import read_json, require_version, write_json

FORMAT_VERSION = 2
_PATH_SETTINGS = ("data", "val_data", "image_root", "cache_dir", "adapter_path", "teacher", "json_schema")
FINAL = ("finished", "stopped early")  # the statuses of a run that has nothing left to do
CONTINUE = "The same command, without --overwrite, continues the run."


@dataclass
class Progress:
    """Says how far a run has come. With the tensors, it is all of a run's state.

    The order of the rows, the learning rate and dropout are functions of the seed and the step, and so are not stored.
    """

    step: int = 0
    validated_step: int = 0
    loss: float | None = None
    val_loss: float | None = None
    val_score: float | None = None  # the task's score, if that is what picks the best checkpoint
    best_val_loss: float | None = None  # these three are of the best checkpoint
    best_val_score: float | None = None
    best_score_at_least: float | None = None  # the low end of its 95% interval
    best_step: int | None = None
    validations_since_best: int = 0
    skipped_in_a_row: int = 0
    skipped: int = 0

    def note_update(self, loss: float | None) -> None:
        """Takes None for an update that was skipped, since its loss or gradient was not finite."""
        if loss is None:
            self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
        else:
            self.loss, self.skipped_in_a_row = loss, 0

    def note_validation(self, loss: float, score: float | None = None, score_at_least: float | None = None) -> None:
        """Notes a validation. The best has the highest score, and of equal scores or of none, the lowest loss."""
        self.validated_step = self.step
        self.val_loss, self.val_score = loss if math.isfinite(loss) else None, score
        self.validations_since_best += 1
        is_better = self.best_val_loss is None or (score or 0, -loss) > (self.best_val_score or 0, -self.best_val_loss)
        if is_better and math.isfinite(loss):
            self.best_val_loss, self.best_val_score, self.best_score_at_least = loss, score, score_at_least
            self.best_step, self.validations_since_best = self.step, 0

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience

    def keeps_best(self, patience: int | None, status: str) -> bool:
        """Tells whether the run's adapter is an earlier one than its last.

        It is with early stopping, or if the last scored clearly worse. Among few rows the highest score is mostly luck,
        and the last checkpoint has had the whole schedule.
        """
        is_last_worse = self.best_score_at_least is not None and (self.val_score or 0) < self.best_score_at_least
        return bool(patience or is_last_worse) and status in FINAL and self.best_step not in (None, self.step)


@dataclass(frozen=True)
class RunRecord:
    status: str
    identity: dict[str, Any] | None = None  # None if no run has started here
    error: str | None = None
    id: str = ""
    command: str = ""
    ranks: int = 1
    data: str | None = None  # as it was given; None for rows from Python
    sources: list[dict[str, Any]] = field(default_factory=list)  # if `data` is more than one path
    config: dict[str, Any] = field(default_factory=dict)
    defaulted: list[str] = field(default_factory=list)  # settings that the run chose, and keeps when it is continued
    auto: dict[str, Any] = field(default_factory=dict)  # the trials and choices of --auto
    paths: dict[str, str] = field(default_factory=dict)  # the local paths of `data`, `sources` and `config`, resolved
    summary: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0  # of training and validating, over all its commands but any that was killed
    progress: Progress | None = None  # written as the run ends
    previous: dict[str, str] = field(default_factory=dict)  # the `id` and relative `path` of the run that it updates
    scores: dict[str, Any] = field(default_factory=dict)  # the main score of its report, and any comparison

    def settings(self) -> dict[str, Any]:
        """Returns `config` and `data`, valid in any working directory. What has moved is sought as it was given."""
        found: dict[str, Any] = {name: path for name, path in self.paths.items() if Path(path).exists()}
        sources = [
            DataSource(**{name: found.pop(f"{number}.{name}", value) for name, value in source.items()})
            for number, source in enumerate(self.sources)
        ]
        return {**self.config, "data": sources or self.data, **found}

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self) | {"format_version": FORMAT_VERSION}
        if self.progress is None:
            del values["progress"]
        return values

    def write(self, file: Path) -> None:
        write_json(file, self.to_dict())


def read_record(file: Path) -> RunRecord | None:
    """Returns a run's record, or None if there is no such file or it is another program's."""
    try:
        values = read_json(file) if file.exists() else {}
    except InputError:
        raise InputError(
            f"{file} is damaged, or is not a run's record. Restore it, or choose another --output-path; "
            "--adapter-path starts a new run from an adapter or checkpoint here."
        ) from None
    if not {"identity", "status", "format_version"} <= values.keys():
        return None
    require_version(values["format_version"], FORMAT_VERSION, file)
    if "paths" not in values and values["identity"]:
        data, start = data_of_old_record(values, file.parent)
        values |= {"data": data, "paths": resolved_paths({**values["config"], "data": data}, start)}
    if values["format_version"] == 1 and values["identity"]:
        values |= with_first_defaults(values)
    if "progress" in values:
        values["progress"] = Progress(**values["progress"])
    return RunRecord(**{name: value for name, value in values.items() if name in RunRecord.__dataclass_fields__})


def resolved_paths(settings: dict[str, Any], start: Path, sources: Sequence[dict[str, Any]] = ()) -> dict[str, str]:
    paths = {name: start / Path(settings[name]).expanduser() for name in _PATH_SETTINGS if settings.get(name)}
    for number, source in enumerate(sources):
        paths |= {f"{number}.{name}": Path(path) for name, path in resolved_paths(source, start).items()}
    return {name: str(path.resolve()) for name, path in paths.items() if path.exists()}  # a hub id is no path
