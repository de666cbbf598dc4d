"""Says what a run will do, for the user to read before it starts.

`Summary` holds the facts and words them, and `summarize` gathers them from a run.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config import cache_folder
from ..data.example import Example, PlacedImage
from ..data.example_builder import ExampleBuilder
from ..data.grounding import box_warnings
from ..data.image_processor import ImageProcessor
from ..data.video_processor import VideoGeometry
from ..evaluation.task_score import metric_of
from ..kernels import device
from ..media.image_sources import Video
from ..preprocessing.findings import count_classes, measure_shrinking, repeat_warnings, small_text_warnings
from ..preprocessing.splits import Part
from ..spelling import respelled
from ..system.console import counted, duration
from ..system.garbage import uncollected
from ..training.command_time import command_time
from ..training.rl.plan import RolloutPlan
from ..training.setup import Run
from .rendered_row import marked_text
from .rendering import fragment, printable
from .teacher import teacher_facts, teacher_lines, teacher_warnings
from .thumbnails import describe_frames, terminal_picture, terminal_strip
from .verdict import METRIC_LABELS
from .views import describe_views, rows_with_views, save_sheet, views_sheet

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
    """Holds the result of `Trainer.check`: the rows, tokens, memory and time of a run, and its warnings."""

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
    sample: list[tuple[str, bool]]  # spans of the first row, and whether each is trained
    fast: bool = False
    minutes: float | None = None  # an estimate up to the finished report, with what the cache holds
    other_minutes: float | None = None  # with --fast if it is off, and the reverse; None if it cannot be used
    sources: list[dict[str, Any]] = field(default_factory=list)  # each one's name, layout, weight and rows
    classes: dict[str, int] = field(default_factory=dict)  # training rows or boxes of each, if the answers are classes
    shrinking: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)  # of GRPO and PPO: the groups, and the rewards' weights
    videos: dict[str, Any] = field(default_factory=dict)  # their number, lengths, frames and tokens
    documents: dict[str, int] = field(default_factory=dict)  # that are PDFs or have several pages, and their pages
    probe: bool = False
    learning_rate: float | None = None
    epochs: int | None = None
    score: str | None = None  # the metric that picks the best checkpoint, if the loss does not
    views: list[str] = field(default_factory=list)  # how --augment changes the first picture
    views_file: str | None = None  # where `check` has drawn some of them
    auto: list[str] = field(default_factory=list)  # what --auto will do, which the other facts are the start of
    teacher: dict[str, Any] = field(default_factory=dict)  # of distillation: what it is asked, and what is learned
    needs_download: bool = False  # of the weights, whose time the estimate leaves out
    _views: Sequence[Sequence[Example]] = field(default=(), repr=False, compare=False)  # of a few rows
    _preview: tuple[Sequence[PlacedImage], ImageProcessor | None] = field(default=((), None), repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def facts(self) -> list[tuple[str, str]]:
        """Returns the summary's lines, each as a label and a text."""
        validation = f"{self.validation_rows:,} for validation ({self.validation_origin})"
        rows = f"{self.rows:,} to train on, {validation if self.validation_rows else 'none for validation'}"
        images = f"{self.images:,} distinct"
        if self.images:
            images += f", {_from_to(self.image_tokens)} tokens each; "
            images += f"{self.images_over_budget:,} resized to fit --max-image-tokens"
        lengths = ", ".join(f"{name} {value:,}" for name, value in self.length.items())
        fitting = "up to " + counted(self.micro_batches, "part") + " an update"
        tokens = ", on the text after the pictures" if self.fast else ""
        tokens += ", after a linear probe is written into the projector" if self.probe else ""
        updates = f"{self.updates:,} of up to {counted(self.batch_size, 'prompt' if self.sampling else 'row')}"
        updates += f", in {counted(self.epochs, 'epoch')}" if self.epochs else ""
        updates += f", at a peak rate of {self.learning_rate:g}" if self.learning_rate is not None else ""
        if self.score:
            updates += f"; the best is picked by {'agreement' if self.teacher else METRIC_LABELS[self.score]}"
        are_prompts = self.sampling or self.teacher.get("unanswered")
        is_bound = are_prompts or self.teacher.get("lmbda")
        drawn = f". See {self.views_file}" if self.views_file else ""
        views = f"{len(self.views) + 1} of each training picture. The first's others: {'; '.join(self.views)}{drawn}"
        return [
            ("Model", f"{self.model} on {self.device}"),
            ("Data", self.data if self.sources[1:] else f"{self.data}: {self.layout}"),
            *(("Source", _source_line(source)) for source in self.sources if self.sources[1:] or source["weight"] != 1),
            ("Rows", rows + (f", {self.skipped_rows:,} left out as bad" if self.skipped_rows else "")),
            *([("Classes", _classes_line(self.classes))] if self.classes else []),
            *([("Images", images)] if self.images or not self.videos else []),
            *([("Views", views)] if self.views else []),
            *([("Pages", _documents_line(self.documents))] if self.documents else []),
            *([("Videos", _videos_line(self.videos))] if self.videos else []),
            *([("Pixels", _shrinking_line(self.shrinking))] if self.shrinking else []),
            (
                "Length",
                f"{lengths} tokens" + (" in a prompt" if are_prompts else f"; {self.target_share:.1%} are targets"),
            ),
            *(
                ("Changed", f"{counted(self.changes[key], 'row')} {how}")
                for key, how in CHANGES.items()
                if self.changes[key]
            ),
            ("Training", f"{self.tuning}, {self.trainable_parameters:,} parameters{tokens}"),
            *(_sampling_lines(self.sampling) if self.sampling else []),
            *(teacher_lines(self.teacher) if self.teacher else []),
            ("Updates", updates),
            (
                "Memory",
                f"{'up to' if is_bound else 'about'} {self.peak_memory_gb:.3g} GB at the peak "
                f"({self.weights_gb:.3g} GB of weights), within "
                f"{self.memory_limit_gb:.3g} GB; {fitting}{', layers recomputed' if self.recompute_layers else ''}",
            ),
            ("Disk", f"{_size(self.feature_cache_gb)} of cached image features{' and prefixes' if self.fast else ''}"),
            *([("Time", self._time(self.minutes))] if self.minutes is not None and not self.auto else []),
            *(("Auto", line) for line in self.auto),
            *(("Warning", warning) for warning in self.warnings),
        ]

    def _time(self, minutes: float) -> str:
        estimate = f"about {duration(60 * minutes)} in all" + ", after the weights' download" * self.needs_download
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
                *self._video_preview(color),
                *self._views_preview(color),
                f"The first row, with its {start}targets{end} marked:",
                *(f"  {line}" for line in sample.split("\n")),
            ]
        )

    def _video_preview(self, color: bool) -> list[str]:
        video = next((image for image in self._preview[0] if image.is_video), None)
        if video is None or not isinstance(video.geometry, VideoGeometry):
            return []
        name, frames = printable(video.source.name), describe_frames(video.geometry)
        title = f"The first video, {name}, gives {frames}{':' if color else '.'}"
        return [title, *(f"  {line}" for line in (terminal_strip(video) if color else ()))]

    def _views_preview(self, color: bool) -> list[str]:
        image_processor = self._preview[1]
        if not (color and self._views and image_processor):
            return []
        lines = terminal_picture(views_sheet(self._views[:1], image_processor))
        return ["The first picture and its views:", *(f"  {line}" for line in lines)]

    def with_views_drawn(self, folder: Path) -> "Summary":
        """Draws a few pictures and their views into a file in `folder`, and returns the summary that names it."""
        image_processor = self._preview[1]
        if not (self._views and image_processor):
            return self
        return replace(self, views_file=str(save_sheet(views_sheet(self._views, image_processor), folder)))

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
    groups += " of up to {max_completion_length:,} tokens at temperature {temperature:g}".format(**facts)
    groups += (
        "".join(f", {name.replace('_', ' ')} {value:g}" for name, value in facts.get("filters", {}).items()) + "; "
    )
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


@uncollected()
def summarize(run: Run) -> Summary:
    config, splits, memory, example_builder = run.config, run.splits, run.memory, run.spec.example_builder
    footprint, tuning = memory.footprint, run.spec.tuning
    assert tuning
    everything = [*splits.train, *splits.validation]
    shown = {image.key: image for example in everything for image in example.images}
    images = {key: image for key, image in shown.items() if not image.is_video}
    videos = [image for image in shown.values() if image.is_video]
    sizes = {image.info.digest: (image.info.width, image.info.height, image.size) for image in images.values()}
    over_budget = sum(
        count
        for (width, height, asked), count in Counter(sizes.values()).items()
        if example_builder.geometry(width, height, None, asked).tokens > run.spec.max_image_tokens
    )
    peak, micro_batches = run.peak()
    cache_gb = sum(run.cache_needs()) / device.GB if config.cache else 0
    teacher = teacher_facts(run.teacher) if run.teacher else {}
    class_counts, class_warnings = ({}, []) if teacher.get("unanswered") else count_classes(splits)
    warnings = [*splits.warnings, *repeat_warnings(splits.train, splits.validation), *class_warnings]
    warnings += small_text_warnings(list(images.values()), example_builder, cache_folder(config))
    warnings += box_warnings(splits.data.changes)
    if cache_gb > config.cache_size_gb:
        warnings.append(f"The cache needs {cache_gb:.3g} GB. Raise --cache-size-gb, or some pictures run each epoch.")
    if config.fast and not splits.validation:
        warnings.append("With no validation rows, nothing checks that --fast's adapter does as well when it is served.")
    if config.fast and any(example.conversation.annotation for example in splits.train):
        warnings.append("--fast is unproven at learning where things are. For boxes or points, drop it or try both.")
    if tuning.qat and run.spec.base_bits and run.spec.base_bits <= tuning.qat.bits == 4:
        warnings.append(
            f"--qat learns little on a base in {run.spec.base_bits} bits, since a rounded weight has to move by half "
            "a step to change. Train on the original model, with --quantization-bits 8 if memory is short."
        )
    if not memory.share_prefixes and not config.fast:
        warnings.append("With dropout, rows that start alike are computed separately, since each has its own masks.")
    parts = (
        [f"{tuning.kind} of rank {tuning.rank} on {counted(len(tuning.adapted), 'layer')}"] if tuning.adapted else []
    )
    qat = [f"quantization-aware for {tuning.qat.bits} bits"] if tuning.qat else []
    tokens = sum(sequence.length for example in splits.train for sequence in example.sequences)
    first = run.rollouts.prompts[0].prompt if run.rollouts else splits.train[0].sequences[0]
    sample = marked_text(first, example_builder.renderer.vocabulary) + ([("(sampled)", True)] if run.rollouts else [])
    if run.teacher:
        warnings += teacher_warnings(run.teacher)
        sample[-1:] = sample[-1:] if splits.train[0].conversation.is_answered else [("(the teacher's answer)", True)]
    are_prompts = run.rollouts or teacher.get("unanswered")
    reward_model = run.rollouts.reward.model if run.rollouts else None
    views = rows_with_views(run.data)
    previews = [*videos[:2], *list(images.values())[:: len(images) // 6 + 1]]
    return Summary(
        model=run.spec.pretrained.name,
        device=device.name(),
        data=splits.data.name,
        layout=" + ".join(part.description for part in splits.parts),
        rows=len(splits.train),
        validation_rows=len(splits.validation),
        validation_origin=splits.validation_origin,
        skipped_rows=splits.data.skipped,
        images=len(sizes),
        images_over_budget=over_budget,
        image_tokens=_spread([image.geometry.tokens for image in images.values()]),
        length=_spread([row.sequences[0].prompt_length if are_prompts else row.length for row in splits.train]),
        target_share=sum(example.targets for example in splits.train) / tokens,
        changes={key: splits.data.changes[key] for key in (*CHANGES, "dropped_exchanges")},
        tuning=", ".join([*parts, *(f"the whole {part}" for part in tuning.whole), *qat]),
        trainable_parameters=footprint.trained // 4,
        updates=run.data.steps,
        batch_size=run.data.sampler.batch_size,
        micro_batches=micro_batches,
        recompute_layers=memory.gradient_checkpointing,
        weights_gb=(footprint.weights + (reward_model.own_bytes if reward_model else 0)) / device.GB,
        peak_memory_gb=peak / device.GB,
        memory_limit_gb=memory.budget / device.GB,
        feature_cache_gb=min(cache_gb, config.cache_size_gb),
        warnings=list(map(respelled, warnings)),
        sample=sample,
        fast=bool(config.fast),
        probe=bool(config.probe),
        learning_rate=config.learning_rate,
        epochs=config.epochs,
        score=metric_of(run.data.scorer.examples) if run.data.scorer else None,
        views=describe_views(views),
        _views=views,
        minutes=command_time(run).total / 60,
        needs_download=not all(
            spec.pretrained.has_weights for spec in (run.spec, run.teacher.teacher.spec if run.teacher else run.spec)
        ),
        other_minutes=command_time(run, run.other_timing).total / 60 if run.other_timing else None,
        sources=[_source_facts(part) for part in splits.parts],
        classes=class_counts,
        shrinking=measure_shrinking(list(images.values()), example_builder.image_processor),
        sampling=_sampling_facts(run.rollouts) if run.rollouts else {},
        teacher=teacher,
        videos=_video_facts(videos, example_builder) if videos else {},
        documents=_document_facts(list(images.values())),
        _preview=([view.images[0] for row in views[:2] for view in row] or previews, example_builder.image_processor),
    )


def _video_facts(videos: Sequence[PlacedImage], example_builder: ExampleBuilder) -> dict[str, Any]:
    geometries = [video.geometry for video in videos if isinstance(video.geometry, VideoGeometry)]
    unbounded = [
        example_builder.video_geometry(v.source, v.info, None, v.size) for v in videos if isinstance(v.source, Video)
    ]
    return {
        "count": len(geometries),
        "seconds": _spread([round(geometry.clip.seconds) for geometry in geometries]),
        "frames": _spread([len(geometry.frames) for geometry in geometries]),
        "tokens": _spread([geometry.tokens for geometry in geometries]),
        "with_fewer_frames": sum(len(own.frames) < len(free.frames) for own, free in zip(geometries, unbounded)),
        "with_smaller_frames": sum(
            own.crops[0].tokens < free.crops[0].tokens for own, free in zip(geometries, unbounded)
        ),
    }


def _document_facts(images: Sequence[PlacedImage]) -> dict[str, int]:
    pages = {image.source for image in images if image.is_page}
    return {"count": len({page.files for page in pages}), "pages": len(pages)} if pages else {}


def _sampling_facts(rollouts: RolloutPlan) -> dict[str, Any]:
    names = ("algorithm", "group_size", "max_completion_length", "temperature", "beta")
    facts = {name: getattr(rollouts.config, name) for name in names} | {"rewards": rollouts.reward.description()}
    filters = rollouts.distribution.filters
    if given := {name: value for name, value in filters._asdict().items() if value != filters._field_defaults[name]}:
        facts["filters"] = given
    model = rollouts.reward.model
    if model:
        sizes = {"own_gb": model.own_bytes / device.GB, "shared_gb": model.shared_bytes / device.GB}
        facts["reward_model"] = {"base": model.spec.pretrained.name, **sizes}
    return facts


def _source_facts(part: Part) -> dict[str, Any]:
    return {
        "name": part.name,
        "layout": part.description,
        "weight": part.train.weight,
        "rows": len(part.train.rows),
        "rows_per_epoch": part.train.rows_per_epoch,
        "validation_rows": len(part.validation),
    }


def _spread(values: Sequence[int]) -> dict[str, int]:
    points = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: round(np.percentile(values, point)) for name, point in points.items()} if values else {}
