"""What a run will do, for the user to read before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.example import PlacedImage
from ..data.image_processor import ImageProcessor
from ..data.video_processor import VideoGeometry
from ..system.console import counted, duration
from .html import fragment
from .strips import terminal_strip, told
from .text import printable

SHOWN_CLASSES = 20
CHANGES = {
    "rows_with_shrunk_images": "with images shrunk to fit --max-seq-length",
    "rows_with_dropped_exchanges": "with exchanges dropped from the end to fit --max-seq-length",
    "rows_with_unanswered_ending": "with turns after the last trained answer, which are unused",
    "rows_with_dropped_reasoning": "with reasoning that the model's chat template leaves out",
    "rows_with_unused_sizes": "with an image size that is not used, since this model's crops have a fixed size",
}


@dataclass(frozen=True)
class Summary:
    model: str
    device: str
    data: str
    layout: str
    rows: int
    validation_rows: int
    validation_origin: str
    skipped_rows: int
    images: int
    images_over_budget: int
    image_tokens: dict[str, int]
    length: dict[str, int]
    target_share: float
    changes: dict[str, int]
    tuning: str
    trainable_parameters: int
    updates: int
    batch_size: int
    micro_batches: int
    recompute_layers: bool
    weights_gb: float
    peak_memory_gb: float
    memory_limit_gb: float
    feature_cache_gb: float
    warnings: list[str]
    sample: list[tuple[str, bool]]  # stretches of the first row, and whether each is trained
    fast: bool = False
    minutes: float | None = None  # an estimate, for an empty cache
    other_minutes: float | None = None  # with --fast if it is off, and the reverse; None if it cannot be used
    sources: list[dict[str, Any]] = field(default_factory=list)  # of each: its name, layout, weight and rows
    classes: dict[str, int] = field(default_factory=dict)  # training rows or boxes of each, if the answers are classes
    shrinking: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)  # of GRPO and PPO: the groups, and the rewards' weights
    videos: dict[str, Any] = field(default_factory=dict)  # their number, lengths, frames and tokens
    documents: dict[str, int] = field(default_factory=dict)  # that are PDFs or have several pages, and their pages
    _preview: tuple[Sequence[PlacedImage], ImageProcessor | None] = field(default=((), None), repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_preview"}

    def facts(self) -> list[tuple[str, str]]:
        validation = f"{self.validation_rows:,} for validation ({self.validation_origin})"
        rows = f"{self.rows:,} to train on, {validation if self.validation_rows else 'none for validation'}"
        images = f"{self.images:,} distinct"
        if self.images:
            images += f", {_from_to(self.image_tokens)} tokens each; "
            images += f"{self.images_over_budget:,} resized to fit --max-image-tokens"
        lengths = ", ".join(f"{name} {value:,}" for name, value in self.length.items())
        fitting = "up to " + counted(self.micro_batches, "part") + " an update"
        tokens = ", on the text after the pictures" if self.fast else ""
        return [
            ("Model", f"{self.model} on {self.device}"),
            ("Data", self.data if self.sources[1:] else f"{self.data}: {self.layout}"),
            *(("Source", _source_line(source)) for source in self.sources if self.sources[1:] or source["weight"] != 1),
            ("Rows", rows + (f", {self.skipped_rows:,} left out as bad" if self.skipped_rows else "")),
            *([("Classes", _classes_line(self.classes))] if self.classes else []),
            *([("Images", images)] if self.images or not self.videos else []),
            *([("Pages", _documents_line(self.documents))] if self.documents else []),
            *([("Videos", _videos_line(self.videos))] if self.videos else []),
            *([("Pixels", _shrinking_line(self.shrinking))] if self.shrinking else []),
            (
                "Length",
                f"{lengths} tokens" + (" in a prompt" if self.sampling else f"; {self.target_share:.1%} are targets"),
            ),
            *(
                ("Changed", f"{counted(self.changes[key], 'row')} {how}")
                for key, how in CHANGES.items()
                if self.changes[key]
            ),
            ("Training", f"{self.tuning}, {self.trainable_parameters:,} parameters{tokens}"),
            *(_sampling_lines(self.sampling) if self.sampling else []),
            ("Updates", f"{self.updates:,} of up to {counted(self.batch_size, 'prompt' if self.sampling else 'row')}"),
            (
                "Memory",
                f"{'up to' if self.sampling else 'about'} {self.peak_memory_gb:.3g} GB at the peak "
                f"({self.weights_gb:.3g} GB of weights), within "
                f"{self.memory_limit_gb:.3g} GB; {fitting}{', layers recomputed' if self.recompute_layers else ''}",
            ),
            ("Disk", f"{_size(self.feature_cache_gb)} of cached image features{' and prefixes' if self.fast else ''}"),
            *([("Time", self._time(self.minutes))] if self.minutes is not None else []),
            *(("Warning", warning) for warning in self.warnings),
        ]

    def _time(self, minutes: float) -> str:
        estimate = f"about {duration(60 * minutes)} with an empty cache"
        if self.other_minutes is None:
            return estimate
        return f"{estimate}; about {duration(60 * self.other_minutes)} {'without' if self.fast else 'with'} --fast"

    def text(self, color: bool = False) -> str:
        start, end = ("\033[1;30;42m", "\033[0m") if color else ("[[", "]]")
        shown = [(printable(text, kept="\n\t"), trained) for text, trained in self.sample]
        sample = "".join(f"{start}{text}{end}" if trained else text for text, trained in shown)
        lines = [f"{label:<9}" + printable(value, kept="\n\t") for label, value in self.facts()]
        return "\n".join(
            [
                *lines,
                *self._strip(color),
                f"The first row, with its {start}targets{end} marked:",
                *(f"  {line}" for line in sample.split("\n")),
            ]
        )

    def _strip(self, color: bool) -> list[str]:
        video = next((image for image in self._preview[0] if isinstance(image.geometry, VideoGeometry)), None)
        if video is None or not isinstance(video.geometry, VideoGeometry):
            return []
        title = f"The first video, {printable(video.source.name)}, gives {told(video.geometry)}{':' if color else '.'}"
        return [title, *(f"  {line}" for line in (terminal_strip(video) if color else ()))]

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return fragment("run.jinja", "summary_cell", self, *self._preview)


def _videos_line(facts: dict[str, Any]) -> str:
    seconds, frames, tokens = (_from_to(facts[name]) for name in ("seconds", "frames", "tokens"))
    cuts = [
        f"{facts[key]:,} {key.replace('_', ' ')}" for key in ("with_fewer_frames", "with_smaller_frames") if facts[key]
    ]
    fitted = f"; {' and '.join(cuts)}, to fit --max-video-tokens and --max-seq-length" if cuts else ""
    return f"{facts['count']:,} distinct, of {seconds} s; {frames} frames and {tokens} tokens each{fitted}"


def _documents_line(facts: dict[str, int]) -> str:
    return f"{facts['pages']:,} of the images, from {counted(facts['count'], 'document')}"


def _from_to(spread: dict[str, int]) -> str:
    return str(spread["max"]) if spread["min"] == spread["max"] else f"{spread['min']} to {spread['max']}"


def _sampling_lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    groups = f"{facts['algorithm']}, {counted(facts['group_size'], 'answer')} a prompt"
    groups += " of up to {max_completion_length:,} tokens at temperature {temperature:g}; ".format(**facts)
    groups += f"KL weight {facts['beta']:g}" if facts["beta"] else "no KL term"
    terms = (name if weight == 1 else f"{weight:g} x {name}" for name, weight in facts["rewards"].items())
    rewards, model = " + ".join(terms), facts.get("reward_model")
    if model:
        shared = ", and shares the rest with the policy" if model["shared_gb"] else ""
        rewards += f"; the model is on {model['base']}, adds {_size(model['own_gb'])}{shared}"
    return [("Sampling", groups), ("Rewards", rewards)]


def _source_line(source: dict[str, Any]) -> str:
    weight = " at weight {weight:g}, so {rows_per_epoch:,} an epoch" if source["weight"] != 1 else ""
    return ("{name}: {rows:,} to train on" + weight + ", {validation_rows:,} for validation; {layout}").format(**source)


def _classes_line(counts: dict[str, int]) -> str:
    shown = [f"{name} ({count:,})" for name, count in counts.items()]
    if len(shown) > SHOWN_CLASSES:  # the commonest and the rarest
        shown[SHOWN_CLASSES - 4 : -3] = ["..."]
    return f"{len(counts):,}: {', '.join(shown)}"


def _shrinking_line(facts: dict[str, Any]) -> str:
    usual, most = ("from {}x{} to {}x{}".format(*facts[key]["from"], *facts[key]["to"]) for key in ("median", "most"))
    how = usual if usual == most else f"typically {usual}, and at most {most}"
    return f"{counted(facts['images'], 'image')} shrunk {how}"


def _size(gigabytes: float) -> str:
    return f"{gigabytes:,.1f} GB" if gigabytes >= 1 else f"{gigabytes * 1000:.1f} MB"
