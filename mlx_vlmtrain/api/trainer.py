"""Has `Trainer`, the public front of a run. training/setup.py builds the run, and training/loop.py runs it."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import find_adapter
from ..arguments import checked_call, instances, wrong_type
from ..auto.candidates import Candidates
from ..auto.lifecycle import announcement, chosen_run
from ..config import StrPath, TrainConfig, as_config, cache_folder, changed_settings
from ..errors import InputError
from ..evaluation.held_out import HeldOut, chosen_caveat, held_out, untrained, with_teachers_answers
from ..evaluation.linear_probe import obstacle_to_probe
from ..evaluation.scoring import EvalOptions
from ..inference.constraints import OutputConstraint
from ..kernels import device
from ..loader import LoadedModel, ModelSpec, load_model, load_sharing
from ..metrics.answers import Metric
from ..models.feature_store import open_store
from ..preprocessing.loading import RunData
from ..preprocessing.splits import selection_caveat
from ..reporting.auto import AutoReport, choice_lines
from ..reporting.charts import History
from ..reporting.divergence import DivergenceMonitor
from ..reporting.evaluation import Evaluation
from ..reporting.rendered_row import RenderedRow
from ..reporting.report import ReportWriter, TrainResult
from ..reporting.rewards import RewardMonitor, last_rewards
from ..reporting.summary import Summary, summarize
from ..reporting.trackers import REPORTERS, ProgressBar, notebook_callbacks
from ..runs.folder import RunFolder
from ..runs.record import FINAL, RunRecord
from ..runs.rounds import Round
from ..spelling import respelled
from ..system import macos
from ..system.console import say, without_warnings
from ..system.files import BASELINES_FILE, CONFIG_FILE
from ..training import lifecycle
from ..training.callbacks import Callback
from ..training.checks import require_trained_tokens
from ..training.command_time import command_time
from ..training.distillation.answering import ask_teacher
from ..training.distillation.plan import TeacherPlan
from ..training.distributed import ProcessGroup
from ..training.loop import LoopState
from ..training.loss_terms import LossTerm
from ..training.probe import fit_baseline
from ..training.setup import Run, build_run
from .long_work import long_work
from .model import Model, evaluation_of, loaded_of, spec_of
from .updating import compared_with_previous, next_round


class Trainer:
    """Trains a model. Making one reads and checks the data, and the weights are loaded when they are first needed.

    `model` is an alias, a hub id or a folder. `data` and `val_data` are each a file, a folder, a hub dataset, a
    `datasets.Dataset` or a list of dicts. To mix several, `data` is a list of paths or of `DataSource`s.

    Several trainers can share one `model` from `load`, and another trainer's `data`. Both stay as they were.
    """

    @checked_call
    def __init__(
        self,
        model: StrPath | Model | None,
        data: Any,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        val_data: Any = None,
        callbacks: Sequence[Callback] = (),
        loss_terms: Sequence[LossTerm] = (),
    ) -> None:
        self._set_up(model, data, config, val_data, callbacks, loss_terms)

    @classmethod
    @checked_call
    def update(
        cls,
        run: StrPath,
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        model: StrPath | None = None,
        val_data: Any = None,
        callbacks: Sequence[Callback] = (),
        loss_terms: Sequence[LossTerm] = (),
    ) -> "Trainer":
        """Returns the trainer of a finished run's next round, which `train` then compares with the last.

        It has that run's settings, except where `config` differs, and holds out the same pictures. It reads that run's
        data as it is now, or else `data` in its place. Its folder is a new one beside the last round's.
        """

        def build(base: StrPath, rows: RunData, settings: TrainConfig, previous: Round | None) -> "Trainer":
            if previous and (previous.record.identity or {}).get("loss terms") and not loss_terms:
                raise InputError(f"The run in {previous.folder} had loss terms. Give them to Trainer.update too.")
            trainer = cls.__new__(cls)
            trainer._set_up(base, rows, settings, None, callbacks, loss_terms, previous)
            return trainer

        return next_round(build, run, model, RunData(data, val_data), config)

    def _set_up(
        self,
        model: StrPath | Model | None,
        data: Any,
        config: TrainConfig | Mapping[str, Any] | None,
        val_data: Any,
        callbacks: Sequence[Callback],
        loss_terms: Sequence[LossTerm],
        previous: Round | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike | Model | None):
            raise wrong_type("Trainer(): model", model, "text or a path, or what load() returns")
        config = as_config(config)
        callbacks, terms = instances("callbacks", callbacks, Callback), instances("loss_terms", loss_terms, LossTerm)
        if not isinstance(data, RunData):
            data = RunData(data, val_data)
        self.data: RunData = data if val_data is None or val_data is data.val_data else RunData(data.data, val_data)
        self._shared = model if isinstance(model, Model) else None
        if config.relax_gpu_watchdog:
            macos.relax_gpu_watchdog()
        group = ProcessGroup(config.rank_timeout)
        named_folder = RunFolder(Path(config.output_path).expanduser()) if config.output_path else None
        with lifecycle.failure_noted(named_folder, group), macos.awake():
            group.join()
            reporters = [REPORTERS[name]() for name in dict.fromkeys(config.report_to) if group.is_leader]
            start = spec_of(model) if isinstance(model, Model) else model
            build = partial(build_run, start, self.data, terms=terms, group=group, previous=previous)
            with device.assuming_gpu(_is_for_another_machine(config)):
                run = build(config)
        self._given, self._build = config, partial(build, teacher=run.teacher.teacher if run.teacher else None)
        self._use(run)
        self._candidates = Candidates(self._build, config, run) if config.auto else None  # until it has chosen
        self._callbacks = [*callbacks, *reporters]
        self._model: Model | None = None
        self._state: LoopState | None = None  # of the model in hand, once it has begun to train
        self._is_stored = False  # the run's result is in its folder, and is not what the last update left in memory

    @property
    def is_leader(self) -> bool:
        """Is true on the rank that writes files, and in a run of one process."""
        return self._run.group.is_leader

    @property
    def model(self) -> Model:
        """Is the model that trains, and after `train` the run's result."""
        self._model = self._model or Model(self._load_result() if self._is_stored else self._load_start())
        return self._model

    def check(self) -> Summary:
        """Says what `train` would do. It fetches no weights, and writes nothing to the run's folder."""
        lifecycle.earlier_record(self._run)
        return self._summary.with_views_drawn(cache_folder(self.config) or Path(tempfile.gettempdir()))

    @checked_call
    def row(self, index: int) -> RenderedRow:
        """Returns a training row after the chat template, with its targets marked."""
        rows = self._run.splits.train
        if not -len(rows) <= index < len(rows):
            raise InputError(f"There is no training row {index}. Give a number from 0 to {len(rows) - 1}.")
        rows = rows if rows[index].conversation.is_answered else self._run.given_splits.train
        return RenderedRow(rows[index], self._run.spec.example_builder)

    def train(self) -> TrainResult:
        """Trains, or continues the run in the output folder. An interrupt saves, and is then raised."""
        folder, began = self.output_path, time.monotonic()
        self._require_own_device()
        with (
            lifecycle.claimed(self._run) as (earlier, finished),
            long_work(self.config),
            macos.gpu_failures_explained(training=True),
        ):
            if self._run.teacher and not finished:
                if not self._ask_teacher(self._run.teacher, earlier, began):
                    return TrainResult(folder, "paused", 0, None, None)
                earlier = self._run.folder.record or earlier
            if self._candidates:
                earlier = self._choose(self._candidates, earlier)
            run = _with_time_left(self._run, began) if self.config.auto or self._run.teacher else self._run
            status, progress = finished or self._train(run, earlier)
            keeps_best = progress.keeps_best(self.config.early_stopping, status)
            self._adopt_result(is_in_memory=not keeps_best and bool(self._state and self._state.progress == progress))
            scores = comparison = None
            if self.is_leader and status in FINAL:
                self._store_baseline()
                scores = self._complete_report(is_new=not finished)
                self._note_scores(scores.headline() if scores else {})
                if (own := Round.at(folder)) and own.previous and run.teacher and not run.has_references:
                    say("The rounds are not compared, since no held-out row has a checked answer. Give --val-data.")
                elif own and own.previous:
                    self._adopt_result(is_in_memory=False)  # so that only one model is in memory at a time
                    comparison = compared_with_previous(own, own.previous, self.data, self.config)
                self._note_scores({"against_previous": comparison.verdict_on_update} if comparison else {})
        report = self._report.file if self.is_leader and self._report.file.exists() else None
        val_loss = progress.best_val_loss if keeps_best else progress.val_loss
        has_rewards = run.rollouts or run.loss.objective.trains_reward_model
        rewards: dict[str, Any] = last_rewards(folder) if self.is_leader and has_rewards else {}
        record, val_score = run.folder.record or earlier, progress.best_val_score if keeps_best else progress.val_score
        return TrainResult(
            *(folder, status, progress.step, progress.loss, val_loss, report, scores, progress.skipped),
            **rewards,
            val_score=None if run.teacher else val_score,
            val_agreement=val_score if run.teacher else None,
            auto=AutoReport(record, History(folder)) if record and record.auto else None,
            comparison=comparison,
        )

    def stop(self) -> None:
        """Saves and pauses the run after the current update. Call it from a callback, or from another thread."""
        if self._state:
            self._state.should_stop = True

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
        unconstrained: bool = False,
        include_trained: bool = False,
    ) -> Evaluation:
        """Does what `Model.evaluate` does, on the run's validation rows unless `data` is given."""
        if not (self._state or self._is_stored):
            raise InputError("This Trainer has no tuned model yet. Call train() first; a finished run is only loaded.")
        constraint = OutputConstraint.asked_for(json_schema, choices, unconstrained)
        options = EvalOptions(max_rows, max_tokens, metrics or {}, constraint)
        model, config, splits = loaded_of(self.model), self.config, self._run.given_splits
        if data is None:
            config = replace(config, include_trained=include_trained or config.include_trained)
            caveats = selection_caveat(splits.data.examples, splits.validation)
            caveats += chosen_caveat(model.spec)
            rows = with_teachers_answers(
                HeldOut(splits.validation, splits.files, config, caveats), model.spec, self.output_path
            )
        else:
            config = replace(config, split=None, include_trained=include_trained)  # that split is the one to train on
            rows = held_out(model.spec, data, changed_settings(config))
        with long_work(config):
            return evaluation_of(model, untrained(rows, model.spec), options)

    def _use(self, run: Run) -> None:
        self._run, self.config, self.output_path = run, run.config, run.folder.path
        self._report = ReportWriter(self.output_path, run.spec.pretrained.image_processor, run.rollouts)
        vars(self).pop("_summary", None)

    def _ask_teacher(self, teacher: TeacherPlan, earlier: RunRecord | None, began: float) -> bool:
        """Has the teacher answer, and builds the run again on its answers. Returns False if the time ran out first."""
        run, deadline = self._run, began + 60 * (self.config.max_minutes or math.inf)
        if not teacher.missing() and run.group.size == 1:  # ranks may have different stores, and go by the leader's
            return True
        self._model = None  # so that the two are not in memory together
        if self.is_leader and teacher.missing():
            say(self._summary.text(color=sys.stderr.isatty()))
        with lifecycle.begun(run, earlier, self._summary.to_dict()):
            if not ask_teacher(teacher, run.folder.path, run.group, deadline):
                run.folder.note(status="paused")
                return False
            with without_warnings():
                self._use(replace(self._build(self._given), folder=run.folder))
        self._candidates = self._candidates and Candidates(self._build, self._given, self._run)
        return True

    def _choose(self, candidates: Candidates, earlier: RunRecord | None) -> RunRecord | None:
        """Makes this the plain run that --auto chooses, or has chosen, and returns that run's record."""

        def base() -> LoadedModel | None:
            tuning, self._model = self._run.spec.tuning, None
            if self.is_leader:
                say(self._summary.text(color=sys.stderr.isatty()))
            if not self._run.spec.pretrained.has_weights:
                require_trained_tokens(self._run.spec, self._run.splits.train, self.config.ignore)
            if not self._shared and tuning and tuning.kind != "full":  # a full tuning would hold the weights twice
                self._shared = Model(load_model(self._run.spec.base))
            return loaded_of(self._shared) if self._shared else None

        run, earlier = chosen_run(candidates, earlier, base, self._summary.to_dict())
        self._use(run)
        self._candidates, self._model = None, None
        for setting, reason in choice_lines(earlier.auto) if earlier else ():
            say(respelled(f"Auto     {setting}: {reason}"))
        return earlier

    def _train(self, run: Run, earlier: RunRecord | None) -> lifecycle.Outcome:
        if self.is_leader:
            say(self._summary.text(color=sys.stderr.isatty()))
        if self._state or self._is_stored:  # the model in hand has moved from the run's starting point
            self._model, self._state, self._is_stored = None, None, False
        spare = self._run.memory.budget - int(self._summary.peak_memory_gb * device.GB)
        with device.memory_limits(spare):
            model, self._state = loaded_of(self.model), LoopState()
            monitor = RewardMonitor(self.config.algorithm) if run.rollouts else DivergenceMonitor()
            displays = [*notebook_callbacks(), ProgressBar(command_time(run)), monitor]
            callbacks = [self._report, *self._callbacks, *displays]
            return lifecycle.train(run, model, self._state, earlier, self._summary.to_dict(), callbacks)

    def _adopt_result(self, is_in_memory: bool) -> None:
        """Makes `model` the adapter in the run's folder, and no longer the one that the run started from."""
        if not is_in_memory:
            self._model, self._state, self._is_stored = None, None, True
            if self.is_leader:  # users read their terms without asking for the model
                self._run.loss.terms.start(self._run.spec, self.output_path)
        elif self.is_leader and (self.output_path / CONFIG_FILE).exists():
            loaded = loaded_of(self.model)
            loaded.spec = replace(loaded.spec, adapter=find_adapter(self.output_path))

    def _store_baseline(self) -> None:
        """Fits the linear probe that this run's scores are shown beside, if its answers are classes."""
        run, rows = self._run, self._run.data.rows_used()
        is_wanted = run.loss.objective.is_supervised and not obstacle_to_probe(rows, run.spec.metadata.classes)
        if is_wanted and not (self.output_path / BASELINES_FILE).exists():
            probe = fit_baseline(loaded_of(self.model), rows, open_store(self.config))
            with run.folder.writing():
                probe.save(self.output_path)

    def _complete_report(self, is_new: bool) -> Evaluation | None:
        has_answers = self._run.has_references or (self._run.targets and self._run.targets.whole_answers)
        can_score = self.config.report_rows and has_answers and not self._run.loss.objective.trains_reward_model
        return self._report.complete(
            partial(self.evaluate, max_rows=self.config.report_rows) if can_score else None, is_new
        )

    def _note_scores(self, scores: dict[str, Any]) -> None:
        record = self._run.folder.read()
        if scores and record:
            self._run.folder.write(replace(record, scores=record.scores | scores))

    def _load_start(self) -> LoadedModel:
        spec, terms = self._run.spec, self._run.loss.terms
        self._require_own_device()
        if not spec.pretrained.has_weights:
            require_trained_tokens(spec, self._run.splits.train, self.config.ignore)
        terms.start(spec, spec.adapter.folder if spec.adapter else None)
        return self._load(spec)

    def _load_result(self) -> LoadedModel:
        if not self.is_leader:
            raise InputError(
                "The run's adapter is in its folder, which only rank 0 has. "
                "Use trainer.model under `if trainer.is_leader`."
            )
        spec = replace(self._run.spec, adapter=find_adapter(self.output_path), tuning=None)
        # A finished run does not ask its teacher again, so only its adapter may know the form of the answers.
        return self._load(replace(spec, metadata=spec.saved) if self._run.teacher else spec)

    def _load(self, spec: ModelSpec) -> LoadedModel:
        model = load_sharing(spec, loaded_of(self._shared)) if self._shared else load_model(spec)
        return replace(model, terms=self._run.loss.terms)

    def _require_own_device(self) -> None:
        if _is_for_another_machine(self.config):
            raise InputError(
                "--for-metal plans for a Mac's GPU, and there is none here. Use it with check, or drop it."
            )

    @cached_property
    def _summary(self) -> Summary:
        if _is_for_another_machine(self.config):
            with device.assuming_gpu():
                return replace(summarize(self._run), minutes=None)  # this machine's speed says nothing of that one's
        auto = announcement(self._candidates) if self._candidates else []
        return replace(summarize(self._run), auto=list(map(respelled, auto)))


def _with_time_left(run: Run, began: float) -> Run:
    """Takes the time that a teacher or the trials took off --max-minutes."""
    if run.config.max_minutes is None:
        return run
    left = max(run.config.max_minutes - (time.monotonic() - began) / 60, 1e-9)
    return replace(run, config=replace(run.config, max_minutes=left))


def _is_for_another_machine(config: TrainConfig) -> bool:
    if config.for_metal and not device.has_gpu() and not config.max_memory_gb:
        raise InputError(
            "--for-metal cannot see the Mac's memory from here. Give what a run may use of it as --max-memory-gb: "
            "about 5, 10, 20 or 45 for a Mac with 8, 16, 32 or 64 GB."
        )
    return config.for_metal and not device.has_gpu()
