"""Describes the state of the work and each card as JSON, which is all that the page's script knows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import RowError
from ..evaluation.suspects import Suspicion
from ..inference.generator import Answer
from ..reporting.verdict import METRIC_LABELS
from ..runs.rounds import Round
from .assistant import Assistant
from .labelling import Labelling
from .model_worker import Failure
from .pictures import Page, pages_of, require_inside
from .training import Training

Json = dict[str, Any]
TILES = 60  # labelled pictures on one page of the gallery


@dataclass(frozen=True)
class Views:
    labelling: Labelling
    assistant: Assistant
    training: Training
    model_name: str
    notices: Sequence[str]
    later_pages: bool

    def state(self) -> Json:
        labelling, assistant, training, task = self.labelling, self.assistant, self.training, self.labelling.task
        counts = Counter(labelling.answers.values())
        return {
            "name": labelling.data.path.name,
            "labels_file": str(labelling.labels.path),
            "question": task.question,
            "kind": task.kind,
            "classes": [{"name": name, "count": counts[name]} for name in task.classes if task.kind == "classes"],
            "form": task.form and asdict(task.form.root),
            "pictures": len(labelling.items),
            "labelled": len(labelling.answers),
            "for_scoring": labelling.for_scoring,
            "skipped": len(labelling.skipped.keys() - labelling.answers.keys()),
            "suspects": len(assistant.suspects()),
            "to_audit": assistant.audit_left(),
            "embedded": int(labelling.queue.embeddings.is_known.sum()) + len(assistant.failures),
            "can_undo": labelling.can_undo,
            "notices": list(self.notices),
            "model": {"name": Path(training.adapter or self.model_name).name, "status": assistant.status},
            "model_error": assistant.error,
            "training": training.progress | {"obstacle": training.obstacle()},
            "rounds": list(map(self._round, training.rounds)),
            "commands": training.commands(),
        }

    def line(self, view: str) -> list[int]:
        """Returns the first few pictures of a view."""
        labelling = self.labelling
        if view == "suspects":
            return self.assistant.suspects()[:3]
        if view == "skipped":
            return [index for index in labelling.skipped if index not in labelling.answers][:3]
        return labelling.queue.ahead

    def pages(self, index: int) -> list[Page]:
        item = self.labelling.items[index]
        require_inside(item, self.labelling.data.path)
        return pages_of(item, self.later_pages)

    def card(self, index: int) -> Json:
        labelling, item, form = self.labelling, self.labelling.items[index], self.labelling.task.form
        label, failure = labelling.answers.get(index, ""), self.assistant.failures.get(index)
        card = {"id": index, "name": item.name, "question": labelling.question_of(index), "label": label}
        try:
            fault = item.fault or (failure and failure.is_picture and failure.message)
            card |= {"fault": fault} if fault else {"pages": len(self.pages(index))}
        except RowError as error:
            card["fault"] = str(error)
        if "fault" in card:
            return card
        self.assistant.show(index)
        judged, suspicion = self.assistant.suspicions.get(index, ("", None))
        if judged == label and isinstance(suspicion, Suspicion):
            card |= {"suspicion": suspicion.whole, "field_suspicion": suspicion.fields}
        suggestion, answer = self._suggestion(index), self.assistant.answers.get(index)
        if form:
            card["values"] = form.values_of(label) if label else None
            suggestion = suggestion and suggestion | {"values": form.values_of(suggestion["answer"])}
        is_coming = self.assistant.status not in ("paused", "failed") and self.assistant.will_answer(index)
        return card | {
            "is_for_scoring": labelling.is_for_scoring(index),
            "suggestion": suggestion,
            "is_waiting": is_coming and answer is None,
            "why_none": answer.message if isinstance(answer, Failure) else "",
        }

    def look_alikes(self, index: int) -> Json:
        """Returns the grid of a picture. Those that the probe takes for its class are chosen to begin with.

        So it is the probe's class that is suggested for them, and not what the model says of the first alone.
        """
        labelling, queue = self.labelling, self.labelling.queue
        own, found = queue.suggestion(index), queue.look_alikes(index, labelling.done)
        tiles = [self._tile(other) | {"is_chosen": queue.suggestion(other) == own} for other in found]
        return {"tiles": tiles, "suggestion": {"answer": own, "source": "probe"} if own else None}

    def gallery(self, answer: str | None, start: int) -> Json:
        """Returns the labelled pictures, or those of one class, the latest first."""
        labelling, rows = self.labelling, self.labelling.labels.rows
        found = [index for index, own in labelling.answers.items() if answer in (None, own)]
        found.sort(key=lambda index: -rows[labelling.items[index].key].revision)
        return {"tiles": list(map(self._tile, found[start : start + TILES])), "total": len(found), "size": TILES}

    def _tile(self, index: int) -> Json:
        label = self.labelling.answers.get(index, "")
        return {"id": index, "name": self.labelling.items[index].name, "label": label[:200]}

    def _suggestion(self, index: int) -> Json | None:
        labelling, assistant, task = self.labelling, self.assistant, self.labelling.task
        answer, guess = assistant.answers.get(index), labelling.data.existing.get(labelling.items[index].key)
        found: Json | None = {"answer": guess.answer, "source": "file"} if guess and guess.is_guess else None
        if isinstance(answer, Answer) and answer.text and not answer.truncated and (assistant.is_tuned or not found):
            text = task.renamed(answer.text, assistant.renames_before) if assistant.is_tuned else answer.text
            found = {"answer": text, "source": "tuned" if assistant.is_tuned else "base"}
            found |= {"confidence": answer.confidence, "field_confidence": answer.field_confidence or {}}
        if task.kind != "classes":
            return found
        if index in labelling.answers:
            return found if found and found["source"] == "tuned" else None
        if labelling.is_for_scoring(index):  # a person who sees a suggestion tends to agree with it
            return None
        probed = labelling.queue.suggestion(index)
        known = {task.renamed(name, assistant.renames_before) for name in assistant.metadata.choices}
        is_beaten = not found or {"base": not assistant.will_answer(index), "tuned": known and probed not in known}.get(
            found["source"]
        )
        if probed in task.classes and is_beaten:
            return {"answer": probed, "source": "probe"}
        return found if found and found["answer"] else None

    def _round(self, run: Round) -> Json:
        summary, scores, earlier = run.record.summary, dict(run.record.scores), run.previous
        if earlier and self.training.renames_before(earlier) != self.training.renames_before(run):
            scores.pop("against_previous", None)  # the last model would be marked wrong for the old names
        scores |= {"metric": METRIC_LABELS[scores["metric"]]} if "metric" in scores else {}
        return scores | {"labels": summary["rows"] + summary["validation_rows"], "folder": str(run.folder)}
