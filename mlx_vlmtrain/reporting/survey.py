"""The facts of a summary, from a run."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.example import PlacedImage
from ..data.example_builder import ExampleBuilder
from ..data.grounding import box_warnings
from ..data.video_processor import VideoGeometry
from ..kernels import device
from ..media.image_sources import Video
from ..preprocessing.findings import count_classes, measure_shrinking, repeat_warnings, small_text_warnings
from ..preprocessing.splits import Part
from ..spelling import respelled
from ..system.console import counted
from ..system.garbage import uncollected
from ..training.rl.plan import RolloutPlan
from ..training.setup import Run
from .rendered_row import marked_text
from .summary import CHANGES, Summary


@uncollected()
def summarize(run: Run) -> Summary:
    config, splits, data, memory, example_builder = (
        run.config,
        run.splits,
        run.data,
        run.memory,
        run.spec.example_builder,
    )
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
    class_counts, class_warnings = count_classes(splits)
    warnings = [*splits.warnings, *repeat_warnings(splits.train, splits.validation), *class_warnings]
    warnings += small_text_warnings(list(images.values()), example_builder) + box_warnings(splits.data.changes)
    if cache_gb > config.cache_size_gb:
        warnings.append(f"The cache needs {cache_gb:.3g} GB. Raise --cache-size-gb, or some pictures run each epoch.")
    if config.fast and not splits.validation:
        warnings.append("With no validation rows, nothing checks that --fast's adapter does as well when it is served.")
    if config.fast and any(example.conversation.annotation for example in splits.train):
        warnings.append("--fast is unproven at learning where things are. For boxes or points, drop it or try both.")
    if not memory.share_prefixes and not config.fast:
        warnings.append("With dropout, rows that start alike are computed separately, since each has its own masks.")
    parts = (
        [f"{tuning.kind} of rank {tuning.rank} on {counted(len(tuning.adapted), 'layer')}"] if tuning.adapted else []
    )
    tokens = sum(sequence.length for example in splits.train for sequence in example.sequences)
    sample = marked_text(splits.train[0].sequences[0], example_builder.renderer.vocabulary)
    reward_model = run.rollouts.reward.model if run.rollouts else None
    if run.rollouts:
        sample = [
            *marked_text(run.rollouts.prompts[0].prompt, example_builder.renderer.vocabulary),
            ("(sampled)", True),
        ]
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
        length=_spread([row.sequences[0].prompt_length if run.rollouts else row.length for row in splits.train]),
        target_share=sum(example.targets for example in splits.train) / tokens,
        changes={key: splits.data.changes[key] for key in (*CHANGES, "dropped_exchanges")},
        tuning=", ".join([*parts, *(f"the whole {part}" for part in tuning.whole)]),
        trainable_parameters=footprint.trained // 4,
        updates=data.steps,
        batch_size=config.batch_size,
        micro_batches=micro_batches,
        recompute_layers=memory.recompute,
        weights_gb=(footprint.weights + (reward_model.own_bytes if reward_model else 0)) / device.GB,
        peak_memory_gb=peak / device.GB,
        memory_limit_gb=memory.budget / device.GB,
        feature_cache_gb=min(cache_gb, config.cache_size_gb),
        warnings=list(map(respelled, warnings)),
        sample=sample,
        fast=config.fast,
        minutes=run.timing.remaining() / 60,
        other_minutes=run.other_timing.remaining() / 60 if run.other_timing else None,
        sources=[_source_facts(part) for part in splits.parts],
        classes=class_counts,
        shrinking=measure_shrinking(list(images.values()), example_builder.image_processor),
        sampling=_sampling_facts(run.rollouts) if run.rollouts else {},
        videos=_video_facts(videos, example_builder) if videos else {},
        documents=_document_facts(list(images.values())),
        _preview=([*videos[:2], *list(images.values())[:: len(images) // 6 + 1]], example_builder.image_processor),
    )


def _video_facts(videos: Sequence[PlacedImage], example_builder: ExampleBuilder) -> dict[str, Any]:
    reels = [video.geometry for video in videos if isinstance(video.geometry, VideoGeometry)]
    unbounded = [
        example_builder.video_geometry(v.source, v.info, None, v.size) for v in videos if isinstance(v.source, Video)
    ]
    return {
        "count": len(reels),
        "seconds": _spread([round(video_geometry.clip.seconds) for video_geometry in reels]),
        "frames": _spread([len(video_geometry.frames) for video_geometry in reels]),
        "tokens": _spread([video_geometry.tokens for video_geometry in reels]),
        "with_fewer_frames": sum(len(own.frames) < len(free.frames) for own, free in zip(reels, unbounded)),
        "with_smaller_frames": sum(own.crops[0].tokens < free.crops[0].tokens for own, free in zip(reels, unbounded)),
    }


def _document_facts(images: Sequence[PlacedImage]) -> dict[str, int]:
    pages = {image.source for image in images if image.is_page}
    return {"count": len({page.files for page in pages}), "pages": len(pages)} if pages else {}


def _sampling_facts(rollouts: RolloutPlan) -> dict[str, Any]:
    names = ("algorithm", "group_size", "max_completion_length", "temperature", "beta")
    facts = {name: getattr(rollouts.config, name) for name in names} | {"rewards": rollouts.reward.description()}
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
