"""One trainer on one workload: run it, and keep the result."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from . import machine
from .process import Usage
from .sides import SIDES, Job, Training
from .workloads import Workload
from .workspace import Workspace


@dataclass(frozen=True)
class Measurement:
    usage: Usage
    training: Training
    weights: str
    weights_gb: float
    hardware: str
    versions: str

    @property
    def above_weights_gb(self) -> float | None:
        peak = self.training.mlx_peak_gb
        return None if peak is None else peak - self.weights_gb


def saved(workspace: Workspace, workload: Workload, side: str) -> Measurement | None:
    record = workspace.load(f"{workload.name}.{side}")
    if record is None:
        return None
    return Measurement(**record | {"usage": Usage(**record["usage"]), "training": Training(**record["training"])})


def read_weights(model: Path) -> None:
    """Fill the system's file cache, so that the side that runs first does not pay for the disk."""
    for file in model.glob("*.safetensors"):
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass


def measure(workspace: Workspace, workload: Workload, side: str) -> Measurement:
    name = f"{workload.name}.{side}"
    print(f"{name}: running", file=sys.stderr)
    model, data = workspace.model(workload.model), workspace.data(workload)
    job = Job(workload, model, data, workspace.fresh_folder(name), workspace.baseline)
    read_weights(job.model)
    usage, training = SIDES[side](job)
    origin = workspace.origin(workload.model)
    result = Measurement(
        usage, training, origin["weights"], origin["weights_gb"], machine.hardware(), machine.versions()
    )
    workspace.save(name, asdict(result))
    print(f"{name}: {usage.wall_seconds:.1f} s", file=sys.stderr)
    return result
