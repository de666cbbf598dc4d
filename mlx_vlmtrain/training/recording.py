"""Describes a planned run for its run.json: the identity that tells it from others, and its data and settings."""

import os
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..config import TrainConfig
from ..inference.constraints import read_schema
from ..loader import ModelSpec
from ..models.tensors import sample_digest
from ..preprocessing.loading import RunData
from ..preprocessing.splits import Splits
from ..runs.identity import command_line, data_identity, digest_values
from ..runs.record import RunRecord, resolved_paths
from ..sources import as_sources, as_word, written_sources
from ..system.files import HEAD_FILE
from .reference import Reference
from .rewards.composite import CompositeReward

_LIBRARIES = ("mlx-vlmtrain", "mlx", "transformers", "pillow")


def inputs_identity(
    spec: ModelSpec, splits: Splits, terms_description: list[Any] | None, requested: TrainConfig
) -> dict[str, Any]:
    """Returns the part of a run's identity that its model and its rows make.

    The identity is all that decides what is learned. A rerun has to match it, and its digest names the default folder.
    """
    pretrained, weights = spec.pretrained, [[len(part.train.rows), part.train.weight] for part in splits.parts]
    return {
        "model": pretrained.weights_digest,
        "loss terms": terms_description and digest_values(terms_description),
        "model settings": digest_values(pretrained.raw_config, pretrained.image_settings.values),
        "starting adapter": spec.adapter and sample_digest([spec.adapter.weights_file]),
        **data_identity(splits, requested),
        "source weights": weights if any(weight != 1 for _, weight in weights) else None,
    }


def has_inputs(record: RunRecord, inputs: dict[str, Any]) -> bool:
    return all((record.identity or {}).get(name) == value for name, value in inputs.items())


def scoring_identity(
    reference: Reference | None, reward: CompositeReward | None, requested: TrainConfig
) -> dict[str, Any]:
    """Returns the part of a run's identity that a reference model and the rewards make."""
    identity: dict[str, Any] = {
        "reference model": reference.spec.pretrained.weights_digest if reference and reference.spec else None
    }
    if reward:  # users' functions count by name alone, so that a run can go on once one is corrected
        identity["rewards"] = reward.description()
        if reward.model and (adapter := reward.model.spec.adapter):
            files = sample_digest([adapter.weights_file, adapter.folder / HEAD_FILE])
            identity["reward model"] = digest_values(reward.model.spec.pretrained.weights_digest, files)
        if requested.reward_schema:
            identity["reward schema"] = digest_values(read_schema(requested.reward_schema))
    return identity


def first_record(
    model: str,
    rows: RunData,
    requested: TrainConfig,
    config: TrainConfig,
    reward: CompositeReward | None,
    identity: dict[str, Any],
    ranks: int,
) -> RunRecord:
    """Returns run.json as it is before the first update."""
    sources = written_sources(as_sources(rows.data))
    data = " + ".join(source["data"] for source in sources) or None
    is_one_path = len(sources) == 1 and len(sources[0]) == 1
    # JSON cannot hold functions. The rewards start with those that were given, each under a distinct name.
    names = list(reward.description())[: len(config.reward_functions)] if reward else []
    written: dict[str, Any] = {"val_data": path_text(rows.val_data) or config.val_data, "reward_functions": names}
    settings = asdict(replace(config, **written))
    return RunRecord(
        status="running",
        identity=identity,
        command=command_line(model, [as_word(source) for source in sources], replace(requested, **written)),
        ranks=ranks,
        data=data,
        sources=[] if is_one_path else sources,
        config=settings,
        paths=resolved_paths(
            settings | {"data": data if is_one_path else None}, Path(), () if is_one_path else sources
        ),
        versions={name: version(name) for name in _LIBRARIES},
    )


def path_text(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None
