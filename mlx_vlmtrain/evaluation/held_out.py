"""Chooses the rows to score an adapter on, and reads them as its run read its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config import TrainConfig, cache_folder
from ..data.example import Example
from ..errors import InputError
from ..loader import ModelSpec
from ..metrics.intervals import optimism_of_best
from ..objectives import objective_named
from ..preprocessing.loading import load_held_out, read_as_trained
from ..preprocessing.splits import Splits, assembled, not_for_teacher, selection_caveat
from ..preprocessing.teacher_labels import labelled_by_teacher
from ..runs.adapters import run_of
from ..runs.folder import MetricsFile
from ..runs.record import RunRecord
from ..runs.rows import data_of, trained_on
from ..system.console import counted, warn
from ..system.files import BEST_FOLDER, METRICS_FILE, RECORD_FILE, TEACHER_FILE, TERMS_FILE

_REWARD_SETTINGS = ("reward_functions", "reward_functions_file", "reward_model", "reward_schema")


@dataclass(frozen=True)
class HeldOut:
    """Holds the rows that are to be scored, and where they came from."""

    examples: Sequence[Example]
    files: Sequence[Path]  # the data files that they come from
    config: TrainConfig  # the settings that they were read with
    caveats: Sequence[str] = ()  # on rows that were left out, and on why a score may not hold for new pictures
    teacher_labelled: Sequence[Example] = ()  # of a distilled run's own rows, the same with its teacher's answers

    def inputs(self, spec: ModelSpec) -> list[Path]:
        """Returns every file that scoring these rows reads, so that no output replaces one."""
        run = run_of(spec.adapter.folder) if spec.adapter else None
        of_the_run = [run[0] / name for name in (RECORD_FILE, METRICS_FILE, TERMS_FILE, TEACHER_FILE)] if run else []
        return [*self.files, *_image_files(self.examples), *spec.files(), *of_the_run]


def with_sampling_settings(settings: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Adds the settings that decided how the adapter's run read its rows, if that run read them as prompts."""
    algorithm = spec.metadata.algorithm
    if not (
        spec.metadata.objective.reads_prompts()
        and objective_named(settings.get("algorithm", algorithm)).reads_prompts()
    ):
        return dict(settings)
    run = run_of(spec.adapter.folder) if spec.adapter else None
    recorded = run[1].config if run else {}
    rewards = {name: recorded.get(name, getattr(TrainConfig(), name)) for name in _REWARD_SETTINGS}
    reserved = recorded.get("max_completion_length", 1)  # with no run to ask, the prompt must fit
    return {**rewards, "algorithm": algorithm, "max_completion_length": reserved, **settings}


def held_out(spec: ModelSpec, data: Any, settings: Mapping[str, Any], validation: bool = True) -> HeldOut:
    """Reads `data`, or if that is None, the rows that the adapter's run held out. `settings` are TrainConfig's."""
    spec.require_answers()
    if data is not None:
        config = TrainConfig(**with_sampling_settings(settings, spec))
        examples, files = load_held_out(
            data, spec.example_builder, config, read_as_trained(spec.metadata, config), validation
        )
        checked = [example for example in examples if not example.conversation.is_unchecked]
        return HeldOut(examples, files, config, selection_caveat(examples, checked))
    folder, record = recorded_run(spec)
    splits, config = _split_again(record, spec, settings)
    rows = [example for example in splits.validation if not example.conversation.is_unchecked] or splits.validation
    had, caveats = record.summary["validation_rows"], selection_caveat(splits.data.examples, rows)
    caveats += chosen_caveat(spec)
    if had and not rows:
        raise InputError(
            f"{record.data} does not give the rows that the run in {folder} held out: the data has changed, or the "
            "validation rows were passed in Python. Give the held-out rows with --data."
        )
    if len(rows) < had:
        caveats.append(f"The run held out {counted(had, 'row')}, of which {len(rows):,} can be scored now.")
    return with_teachers_answers(
        HeldOut(rows, [*splits.files, *_image_files(splits.train)], config, caveats), spec, folder
    )


def with_teachers_answers(rows: HeldOut, spec: ModelSpec, folder: Path) -> HeldOut:
    """Adds the answers that the teacher of the run in `folder` gave to its own held-out rows, if it had a teacher."""
    if not (spec.metadata.objective.needs_teacher and rows.examples):
        return rows
    labelled = list(labelled_by_teacher(folder, rows.examples, spec.example_builder).values())
    if not (lacking := len(rows.examples) - len(labelled)):
        return replace(rows, teacher_labelled=labelled)
    caveat = (
        f"No agreement is taken on {lacking:,} of {counted(len(rows.examples), 'held-out row')}, for which "
        f"{folder / TEACHER_FILE} has no whole answer of the teacher. Either they are new or ask another question, or "
        "the run's --max-completion-length cut the teacher short."
    )
    if not (labelled or any(example.conversation.is_answered for example in rows.examples)):
        raise InputError(f"{caveat} For accuracy, give `evaluate` --data that has answers.")
    return replace(rows, teacher_labelled=labelled, caveats=[*rows.caveats, caveat])


def chosen_caveat(spec: ModelSpec) -> list[str]:
    """Says by how much a run's validation rows flatter the adapter, if it is the checkpoint that they chose."""
    run = run_of(spec.adapter.folder) if spec.adapter else None
    optimism = optimism_of(*run, is_best=spec.adapter.folder.name == BEST_FOLDER) if run and spec.adapter else 0
    if not optimism:
        return []
    score = "agreement" if spec.metadata.objective.needs_teacher else "score"
    return [
        f"This checkpoint was picked for its {score} on these rows, which flatters that by about {optimism:.0%}. "
        "Expect that much less on new pictures."
    ]


def optimism_of(folder: Path, record: RunRecord, is_best: bool = False) -> float:
    """Returns by how much the validation rows flatter a run's adapter, which they do only if they chose it."""
    progress, patience = record.progress, record.config["early_stopping"]
    if not (is_best or patience or (progress and progress.keeps_best(patience, record.status))):
        return 0.0
    scores = [line["val_group_scores"] for line in MetricsFile(folder) if "val_group_scores" in line]
    return round(optimism_of_best(np.array(scores)), 2) if scores else 0.0


def audited_rows(spec: ModelSpec, data: Any, settings: Mapping[str, Any]) -> HeldOut:
    """Reads the training rows of `data`, or else of the adapter's run, with any corrections that were made since."""
    spec.require_answers()
    if data is not None:
        return held_out(spec, data, settings, validation=False)
    splits, config = _split_again(recorded_run(spec)[1], spec, settings)
    return HeldOut(splits.train, splits.files, config)


def untrained(rows: HeldOut, *specs: ModelSpec) -> HeldOut:
    """Keeps the rows that give these models a true score. Every score and comparison goes through here."""
    kept = [example for example in rows.examples if not example.conversation.is_unchecked]
    caveats = list(rows.caveats)
    if rows.examples and not kept:
        raise InputError(
            f"Every answer of these rows, such as {rows.examples[0].conversation.where}, is a model's guess that "
            "nobody has checked. Correct each answer, or fill in its `checked` cell if it is right."
        )
    if len(kept) < len(rows.examples):
        caveats.append(f"Left out {counted(len(rows.examples) - len(kept), 'unchecked row')}.")
    for spec in specs:
        known, name = trained_on(spec), name_of(spec)
        seen = known.among(kept, cache_folder(rows.config))
        if seen and rows.config.include_trained:
            caveats.append(f"The scores flatter {name}: it trained on {len(seen):,} of {counted(len(kept), 'row')}.")
        elif seen and len(seen) == len(kept):
            others = "its teacher" if spec.metadata.objective.needs_teacher else "an adapter before it"
            raise InputError(
                f"{name}, or {others}, trained on all of these rows, so they would flatter it. Give --data "
                "with other pictures, or --include-trained to score these all the same."
            )
        elif seen:
            caveats.append(
                f"Left out {counted(len(seen), 'row')} that {name} trained on. --include-trained scores them too."
            )
            kept = [example for example in kept if example not in seen]
        if not known.is_complete:
            caveats.append(
                f"{name} may have trained on some of these rows, which would flatter it: there is no whole record of "
                "what it, or an adapter before it, trained on."
            )
    for caveat in caveats:
        warn(caveat)
    return replace(rows, examples=kept, files=[*rows.files, *_image_files(rows.examples)], caveats=caveats)


def _image_files(examples: Sequence[Example]) -> list[Path]:
    return [Path(file.name) for example in examples for image in example.images for file in image.source.files]


def name_of(spec: ModelSpec) -> str:
    return str(spec.adapter.folder) if spec.adapter else "this model"


def recorded_run(spec: ModelSpec) -> tuple[Path, RunRecord]:
    """Returns the folder and the record of the adapter's run. It refuses a run that does not name its data."""
    run = run_of(spec.adapter.folder) if spec.adapter else None
    if run is None or run[1].data is None:
        adapter = spec.adapter.folder if spec.adapter else "A model with no adapter"
        raise InputError(f"{adapter} does not record a data file to take its rows from. Give --data.")
    return run


def _split_again(record: RunRecord, spec: ModelSpec, settings: Mapping[str, Any]) -> tuple[Splits, TrainConfig]:
    """Divides a run's data, as it is now, so that the pictures which it held out are held out again."""
    data, config = data_of(record, spec, settings)
    known = trained_on(spec)
    held = {
        example for source in data.undivided for row in source.rows for example in row if known.has_held_out(row[-1])
    }
    return assembled(data, held, not_for_teacher(data, config) if config.teacher else (), known), config
