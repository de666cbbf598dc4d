"""Trainer: the public front of a run."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import AdapterFiles, find_adapter
from ..arguments import checked_call, instances
from ..config import REWARD_ALGORITHMS, StrPath, TrainConfig, as_config, changed_settings
from ..errors import InputError
from ..evaluation.held_out import HeldOut, held_out, untrained
from ..evaluation.scoring import Scoring
from ..inference.generator import OutputConstraint
from ..kernels import device
from ..loader import LoadedModel, load_model
from ..metrics.answers import Metric
from ..preprocessing.unchecked import selection_caveat
from ..reporting.closing import Report
from ..reporting.evaluation import Evaluation
from ..reporting.notebook import notebook_callbacks
from ..reporting.rendered_row import RenderedRow
from ..reporting.result import TrainResult
from ..reporting.rewards import RewardWatch, last_rewards
from ..reporting.summary import Summary
from ..reporting.survey import summarize
from ..reporting.trackers import REPORTERS, Pace, ProgressBar
from ..runs.adapters import open_adapter
from ..runs.folder import RunFolder
from ..runs.rows import split_for_run
from ..runs.run import Run, failure_noted
from ..sources import as_sources
from ..system import macos
from ..system.console import say
from ..system.own_files import CONFIG_FILE
from ..training.callbacks import Callback
from ..training.job import prepare_job
from ..training.new_tokens import require_trained_tokens
from ..training.objectives.terms import LossTerm
from ..training.progress import FINAL
from ..training.ranks import ProcessGroup
from .model import Model, evaluation_of, loaded_of


class Trainer:
    """Making one reads and checks the data. Weights are loaded when they are first needed.

    `data` and `val_data` are each a file, a folder, a hub dataset, a `datasets.Dataset` or a list of dicts.
    To mix several, `data` is a list of paths or of `DataSource`s.
    """

    @checked_call
    def __init__(
        self,
        model: StrPath | None,
        data: Any,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        val_data: Any = None,
        callbacks: Sequence[Callback] = (),
        loss_terms: Sequence[LossTerm] = (),
    ) -> None:
        config = as_config(config)
        callbacks, terms = instances("callbacks", callbacks, Callback), instances("loss_terms", loss_terms, LossTerm)
        if config.relax_gpu_watchdog:
            macos.relax_gpu_watchdog()
        self._ranks = ProcessGroup(config.rank_timeout)
        named_folder = RunFolder(Path(config.output_path).expanduser()) if config.output_path else None
        with failure_noted(named_folder, self._ranks):
            self._ranks.join()
            reporters = [REPORTERS[name]() for name in dict.fromkeys(config.report_to) if self.is_leader]
            start = _starting_adapter(config.adapter_path) if config.adapter_path else None
            judge = _reward_model(config.reward_model) if config.reward_model else None
            with device.assuming_gpu(_is_for_another_machine(config)):
                self._job = prepare_job(
                    model, start, data, val_data, config, terms, self._ranks.size, judge, split_for_run
                )
            self._run = Run(self._job, self._ranks, _name(model), as_sources(data), _name(val_data))
        self.config, self.output_path = self._job.config, self._run.folder.path
        self._report = Report(self.output_path, self._job.spec.pretrained.image_processor, self._job.practice)
        self._callbacks = [
            self._report,
            *callbacks,
            *reporters,
            *notebook_callbacks(),
            ProgressBar(),
            Pace(self._job.timing),
            *([RewardWatch(self.config.algorithm)] if self._job.practice else []),
        ]
        self._model: Model | None = None
        self._found_finished = False  # so the model is to be read from the folder

    @property
    def is_leader(self) -> bool:
        """True on the rank that writes files, and in a run of one process."""
        return self._ranks.is_leader

    @property
    def model(self) -> Model:
        self._model = self._model or Model(self._load())
        return self._model

    def check(self) -> Summary:
        """What `train` would do. Fetches no weights and writes nothing to the run's folder."""
        self._run.inspect()
        return self._summary

    @checked_call
    def row(self, index: int) -> RenderedRow:
        """A training row after the chat template, with its targets marked."""
        rows = self._job.splits.train
        if not -len(rows) <= index < len(rows):
            raise InputError(f"There is no training row {index}. Give a number from 0 to {len(rows) - 1}.")
        return RenderedRow(rows[index], self._job.spec.example_builder)

    def train(self) -> TrainResult:
        """Continues the run in the output folder, if there is one. An interrupt saves, and is then raised."""
        run, config = self._run, self.config
        self._require_own_plan()
        with run.claimed() as finished, macos.awake(), macos.gpu_failures_explained(training=True):
            if finished:
                status, progress = finished
                if run.loop is None or run.loop.progress != progress:
                    self._forget_model(found_finished=True)
            else:
                if self.is_leader:
                    say(self._summary.text(color=sys.stderr.isatty()))
                if self._is_tuned():  # the model in hand has moved from the run's starting point
                    self._forget_model(found_finished=False)
                spare = self._job.memory.budget - int(self._summary.peak_memory_gb * device.GB)
                with device.memory_limits(spare, config.wire_memory):
                    status, progress = run.train(loaded_of(self.model), self._summary.to_dict(), self._callbacks)
                if progress.keeps_best(config.early_stopping, status):
                    self._forget_model(found_finished=True)
                else:
                    self._adopt_own_adapter()
            scores = None
            if self.is_leader and status in FINAL:
                score = partial(self.evaluate, max_rows=config.report_rows)
                rows = (example.conversation for example in self._job.splits.validation)
                has_answers = any(row.is_answered and not row.is_unchecked for row in rows)
                can_score = config.report_rows and has_answers and config.algorithm != "reward"
                scores = self._report.complete(score if can_score else None, is_new=not finished)
        report = self._report.file if self.is_leader and self._report.file.exists() else None
        keeps_best = progress.keeps_best(config.early_stopping, status)
        losses = progress.loss, progress.best_val_loss if keeps_best else progress.val_loss
        rewards = last_rewards(self.output_path) if self.is_leader and config.algorithm in REWARD_ALGORITHMS else {}
        return TrainResult(
            self.output_path, status, progress.step, *losses, report, scores, progress.skipped, **rewards
        )

    def stop(self) -> None:
        """For callbacks: save and pause after the current update."""
        if self._run.loop:
            self._run.loop.stop_requested = True

    @checked_call
    def evaluate(
        self,
        data: Any = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        include_trained: bool = False,
    ) -> Evaluation:
        """`Model.evaluate`, on the run's validation rows unless `data` is given."""
        if not self._is_tuned():
            raise InputError("This Trainer has no tuned model yet. Call train() first; a finished run is only loaded.")
        scoring = Scoring(max_rows, max_tokens, metrics or {}, OutputConstraint.of(json_schema, choices))
        model = loaded_of(self.model)
        config, splits = self.config, self._job.splits
        if data is None:
            config = replace(config, include_trained=include_trained or config.include_trained)
            rows = HeldOut(
                splits.validation, splits.files, config, selection_caveat(splits.data.examples, splits.validation)
            )
        else:
            config = replace(config, split=None, include_trained=include_trained)  # that split is the one to train on
            rows = held_out(model.spec, data, changed_settings(config))
        return evaluation_of(model, untrained(rows, model.spec), scoring)

    def _adopt_own_adapter(self) -> None:
        """The model now belongs to this run, and no longer to the one that it started from."""
        if self.is_leader and (self.output_path / CONFIG_FILE).exists():
            loaded = loaded_of(self.model)
            loaded.spec = replace(loaded.spec, adapter=find_adapter(self.output_path))

    def _require_own_plan(self) -> None:
        if _is_for_another_machine(self.config):
            raise InputError(
                "--for-metal plans for a Mac's GPU, and there is none here. Use it with check, or drop it."
            )

    def _is_tuned(self) -> bool:
        return self._found_finished or self._run.loop is not None

    def _forget_model(self, found_finished: bool) -> None:
        self._model, self._run.loop, self._found_finished = None, None, found_finished
        if found_finished and self.is_leader:  # users read their terms without asking for the model
            self._job.loss.terms.start(self._job.spec, self.output_path)

    def _load(self) -> LoadedModel:
        spec, terms = self._job.spec, self._job.loss.terms
        self._require_own_plan()
        if not self._found_finished:
            if not spec.pretrained.has_weights:
                require_trained_tokens(spec, self._job.splits.train, self.config.ignore)
            terms.start(spec, spec.adapter.folder if spec.adapter else None)
        elif self.is_leader:
            spec = replace(spec, adapter=find_adapter(self.output_path), tuning=None)
        else:
            raise InputError(
                "The run's adapter is in its folder, which only rank 0 has. "
                "Use trainer.model under `if trainer.is_leader`."
            )
        return replace(load_model(spec), terms=terms)

    @cached_property
    def _summary(self) -> Summary:
        if not _is_for_another_machine(self.config):
            return summarize(self._job)
        with device.assuming_gpu():
            return replace(summarize(self._job), minutes=None)  # this machine's speed says nothing of that one's


def _is_for_another_machine(config: TrainConfig) -> bool:
    if config.for_metal and not device.has_gpu() and not config.max_memory_gb:
        raise InputError(
            "--for-metal cannot see the Mac's memory from here. Give what a run may use of it as --max-memory-gb: "
            "about 5, 10, 20 or 45 for a Mac with 8, 16, 32 or 64 GB."
        )
    return config.for_metal and not device.has_gpu()


def _starting_adapter(path: StrPath) -> AdapterFiles:
    if not Path(path).expanduser().exists():  # in mlx-lm, this flag names the output
        raise InputError(
            f"--adapter-path {path} does not exist. It names an adapter to start from; the folder to save to is "
            "--output-path."
        )
    return open_adapter(path)


def _reward_model(path: StrPath) -> AdapterFiles:
    if not Path(path).expanduser().exists():
        raise InputError(f"--reward-model {path} does not exist. Give the folder of a run of --algorithm reward.")
    return open_adapter(path, "--reward-model")


def _name(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None
