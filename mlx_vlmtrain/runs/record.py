"""run.json: what a run is, and how it ended."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..migrations import data_of_old_record
from ..sources import DataSource
from ..system.files import read_json, require_version, write_json
from .progress import Progress

FORMAT_VERSION = 1
_PATH_SETTINGS = ("data", "val_data", "image_root", "cache_dir")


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
    paths: dict[str, str] = field(default_factory=dict)  # those of the three above that are local, resolved
    summary: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    progress: Progress | None = None  # written as the run ends

    def settings(self) -> dict[str, Any]:
        """`config` and `data`, valid in any working directory. What has moved since is sought as it was given."""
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
    """None if there is no such file, or if it is another program's."""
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
    if "progress" in values:
        values["progress"] = Progress(**values["progress"])
    return RunRecord(**{name: value for name, value in values.items() if name in RunRecord.__dataclass_fields__})


def resolved_paths(settings: dict[str, Any], start: Path, sources: Sequence[dict[str, Any]] = ()) -> dict[str, str]:
    paths = {name: start / Path(settings[name]).expanduser() for name in _PATH_SETTINGS if settings.get(name)}
    for number, source in enumerate(sources):
        paths |= {f"{number}.{name}": Path(path) for name, path in resolved_paths(source, start).items()}
    return {name: str(path.resolve()) for name, path in paths.items() if path.exists()}  # a hub id is no path
