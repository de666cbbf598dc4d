"""Shows two runs' scores side by side, as text, in a notebook, and in a file."""

from typing import Any

from ..arguments import checked_call
from ..config import StrPath
from ..evaluation.compare import RunPair
from ..evaluation.scores import Prediction, main_metric_of, paired_differences
from ..metrics.answers import FIELD
from ..system.console import counted
from ..system.files import finite
from .evaluation import FIELDS_SHOWN
from .rendering import aligned, fragment, one_line, save_lines
from .verdict import METRIC_LABELS, gain

ROWS_SHOWN = 10


class Comparison:
    """Holds the result of `Model.compare`.

    `differences` maps each metric to the `first` run's value, the `second`'s, and the `interval` of their difference.
    `fields` has the same for each field of JSON answers.
    """

    def __init__(self, pair: RunPair, first: list[Prediction], second: list[Prediction]) -> None:
        self._pair, self._rows = pair, list(zip(first, second))
        self.names, self.caveats, self.settings = pair.names, pair.caveats, pair.settings_that_differ()
        found = paired_differences(first, second)
        self.differences = {name: own for name, own in found.items() if not name.startswith(FIELD)}
        self.fields = {name.removeprefix(FIELD): own for name, own in found.items() if name.startswith(FIELD)}
        wrong = [(one, other) for one, other in self._rows if not one.rightness == other.rightness == 1]
        changed = [(one, other) for one, other in wrong if one.answers != other.answers]
        self._changed = sorted(changed, key=lambda rows: -abs(rows[0].rightness - rows[1].rightness))

    @property
    def verdict(self) -> str:
        name = main_metric_of([row for row, _ in self._rows])
        low, high = gain(name, self.differences[name].interval)
        if low <= 0 <= high:
            return f"On {counted(len(self._rows), 'row')}, the difference in {name} could be chance."
        better, worse = self.names if low > 0 else reversed(self.names)
        return f"{better} is better than {worse} in {name}, by more than chance."

    @property
    def verdict_on_update(self) -> str:
        """Is the verdict for a first run that updates the second."""
        name = main_metric_of([row for row, _ in self._rows])
        new, old, interval = self.differences[name]
        low, high = gain(name, interval)
        finding = "better than" if low > 0 else "worse than" if high < 0 else "not clearly better or worse than"
        return (
            f"The new model is {finding} the last: {METRIC_LABELS[name]} went from {old:.0%} to {new:.0%} on the same "
            f"{counted(len(self._rows), 'held-out row')}{', which could be chance' * (low <= 0 <= high)}."
        )

    def to_dict(self) -> dict[str, Any]:
        differences, fields = (
            {
                name: {"run": one, "against": other, "difference": one - other, "interval": list(interval)}
                for name, (one, other, interval) in own.items()
            }
            for own in (self.differences, self.fields)
        )
        facts = {"run": self.names[0], "against": self.names[1], "rows": len(self._rows), "differences": differences}
        facts |= {"fields": fields} if fields else {}
        changed = [_row_dict(*rows) for rows in self._changed]
        return finite(facts | {"settings": self.settings, "changed": changed, "caveats": self.caveats})

    @checked_call
    def save_predictions(self, path: StrPath) -> None:
        """Writes both runs' answers to every row, as JSONL."""
        save_lines(path, self._pair.inputs(), (_row_dict(*rows) for rows in self._rows))

    def _table(self) -> list[tuple[str, ...]]:
        """Returns a line for each metric, and then for the fields that differ most."""
        fields = sorted(self.fields.items(), key=lambda item: -abs(item[1].first - item[1].second))[:FIELDS_SHOWN]
        lines = self.differences | {f"field {name}": own for name, own in fields}
        return [
            (name, f"{one:.3f}", f"{other:.3f}", f"{one - other:+.3f} ({low:+.3f} to {high:+.3f})")
            for name, (one, other, (low, high)) in lines.items()
        ]

    def _tally(self) -> str:
        gains = [one.rightness - other.rightness for one, other in self._changed]
        better, worse = sum(change > 0 for change in gains), sum(change < 0 for change in gains)
        return f"{counted(len(gains), 'answer')} changed: {better:,} better in the first run, and {worse:,} worse."

    def __repr__(self) -> str:
        header = (counted(len(self._rows), "row"), *(name[-40:] for name in self.names), "difference, 95% interval")
        changed = [
            (
                one.where[-40:],
                *(one_line(text, 40) for text in (one.references[0], one.answers["tuned"], other.answers["tuned"])),
            )
            for one, other in self._changed[:ROWS_SHOWN]
        ]
        parts = [
            aligned([header, *self._table()]),
            "\n  ".join(["Settings that differ:", *(one_line(text, 200) for text in self.settings or ["none"])]),
            self._tally() + (f"\n{aligned([('row', 'reference', 'first', 'second'), *changed])}" if changed else ""),
            "\n".join([*self.caveats, self.verdict]),
        ]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        image_processor = self._pair.specs[0].pretrained.image_processor
        return fragment(
            "checks.jinja", "comparison_cell", self, self._table(), self._tally(), self._changed[:6], image_processor
        )


def _row_dict(one: Prediction, other: Prediction) -> dict[str, Any]:
    first, second = one.to_dict(), other.to_dict()
    shared = {key: first[key] for key in ("where", "images", "question", "references")}
    scores = {"run": first["scores"]["tuned"], "against": second["scores"]["tuned"]}
    return shared | {"run": first["tuned"], "against": second["tuned"], "scores": scores}
