"""Is the Train button. It starts and stops a round, and hands each finished one to the assistant."""

import re
import shlex
import threading
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import AdapterMetadata
from ..errors import InputError, TrainingError
from ..runs.adapters import open_adapter
from ..runs.rounds import Round
from ..system.console import counted, say
from ..system.journal import Journal
from .assistant import Assistant
from .labelling import Labelling
from .processes import Child
from .training_worker import Job, trains_on

FEWEST_LABELS = 4  # to train on


class Training:
    """Only one process has the model at a time, so the assistant pauses while a round trains."""

    def __init__(
        self, job: Job, labelling: Labelling, assistant: Assistant, journal: Journal, metadata: AdapterMetadata
    ) -> None:
        """`metadata` is that of the model which the page began with."""
        self._job, self._labelling, self._assistant, self._journal = job, labelling, assistant, journal
        self._thread: threading.Thread | None = None
        self._child: Child | None = None
        self._stops, self._metadata = 0, metadata
        self.progress: dict[str, Any] = {}  # a `stage` while it runs, and then its `outcome`
        self._find_rounds()
        # Someone who names an earlier round wants that one.
        is_named = job.adapter and self.rounds and Path(job.adapter) == job.folder
        self._use(job.adapter if is_named or not self.rounds else str(self.rounds[-1].folder))

    @property
    def is_running(self) -> bool:
        return "stage" in self.progress

    def obstacle(self) -> str:
        """Says why there can be no round yet, if there cannot."""
        labelling = self._labelling
        answers = [labelling.answers[index] for index in labelling.for_training]
        lacks_score = not (labelling.for_scoring or labelling.queue.for_scoring.issubset(labelling.answers))
        if len(answers) < FEWEST_LABELS or lacks_score:
            return f"Training needs {counted(FEWEST_LABELS, 'label')} to learn from, and one to score on."
        if labelling.task.kind == "classes" and len(set(answers)) < 2:
            return "Training needs labels of two classes."
        return ""

    def start(self) -> None:
        if self.is_running:
            return
        if obstacle := self.obstacle():
            raise InputError(obstacle)
        self._labelling.labels.change({})  # which writes any labels that came with the data
        self.progress, self._stops = {"stage": "preparing", "warnings": []}, 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Has the round save and stop. Asked again, it stops at once."""
        self._stops += self.is_running
        self.progress = self.progress | {"is_stopping": self.is_running}
        if self._child:
            self._child.stop() if self._stops < 2 else self._child.kill()

    def close(self) -> None:
        with self._labelling.lock:
            self.stop()
        if self._thread:
            self._thread.join()

    def commands(self) -> list[tuple[str, str]]:
        """Returns what to do with the model that suggests, each as a title and a command."""
        if not self.adapter:
            return []
        job, run = self._job, ["--adapter-path", self.adapter]
        name = job.labels.parent / Path(self.adapter).name  # each round has files of its own
        predict = ["predict", *run, "--data", str(job.data), *job.reading_flags, "--output-path", f"{name}-answers.csv"]
        export = ["export", *run, "--format", "mlx", "--output-path", f"{name}-model"]
        commands = {"Label the rest": predict, "Export the model": export}
        return [(title, shlex.join(["mlx-vlmtrain", *words])) for title, words in commands.items()]

    def _run(self) -> None:
        ending, renames = {"outcome": "stopped"}, len(self._labelling.task.renames)
        try:
            self._assistant.stop()
            with self._labelling.lock:
                self._child = None if self._stops else Child(f"{__package__}.training_worker", self._hear)
            ending = self._follow(self._child) if self._child else ending
        except (TrainingError, OSError) as error:
            ending = ending if self._stops else {"outcome": "failed", "error": str(error)}
        finally:
            if self._child:
                self._child.close()
            with self._labelling.lock:
                known, self._child = [own.record.id for own in self.rounds], None
                self.progress = {"warnings": self.progress["warnings"]} | ending
                self._find_rounds()
                is_new = self.rounds and self.rounds[-1].record.id not in known
                if is_new:
                    self._journal.put(f"round {self.rounds[-1].record.id}", renames)
                elif ending["outcome"] == "finished":
                    self.progress["outcome"] = "unchanged"
                self._use(str(self.rounds[-1].folder) if is_new else self.adapter)

    def _follow(self, child: Child) -> dict[str, str]:
        child.send(self._job)
        while "outcome" not in (message := child.receive()):
            with self._labelling.lock:
                self.progress = self.progress | message
        if "error" in message:
            say(f"Error: {message['error']}")
        return dict(message)

    def _hear(self, line: str) -> None:
        """Passes the round's output on to the terminal, without its progress bars, and notes what the page shows."""
        if "%|" not in line:
            say(line)
        with self._labelling.lock:
            if line.startswith("Warning: "):
                # One that comes again with other figures takes the place of the first.
                warnings = [*self.progress["warnings"], line.removeprefix("Warning: ")]
                self.progress["warnings"] = list({re.sub(r"\d", "", text): text for text in warnings}.values())
            elif line.startswith(("Trial: ", "Auto ")) and self.progress.get("stage") in ("preparing", "choosing"):
                self.progress |= {"stage": "choosing", "detail": line if line.startswith("Trial") else ""}

    def _find_rounds(self) -> None:
        first = Round.at(self._job.folder)
        self.rounds = first.with_later_rounds() if first and first.is_finished else []
        while self.rounds and (earlier := self.rounds[0].previous) and trains_on(earlier, self._job.labels):
            self.rounds.insert(0, earlier)

    def renames_before(self, run: Round) -> int:
        return int(self._journal.get(f"round {run.record.id}") or 0)

    def _use(self, adapter: str | None) -> None:
        self.adapter, run = adapter, Round.at(Path(adapter)) if adapter else None
        metadata = open_adapter(adapter).metadata if adapter else self._metadata
        self._assistant.start(self._job.model, adapter, metadata, self.renames_before(run) if run else 0)
