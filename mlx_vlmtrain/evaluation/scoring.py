"""Runs the variants of a model over held-out examples, a few rows at a time.

Each result goes into the cache of answers, so an interrupted evaluation continues, and a later one reuses it.
"""

from bisect import bisect_left
from collections import abc
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ..config import TrainConfig
from ..data.batch_sampler import chunks
from ..data.example import Example, PlacedImage
from ..data.example_builder import ExampleBuilder
from ..data.tokens import references_of
from ..errors import InputError
from ..inference.constraints import OutputConstraint
from ..inference.generator import Answer, Generator, Question
from ..inference.planning import ROWS_AT_ONCE, InferencePlan
from ..loader import LoadedModel
from ..metrics.answers import Metric, check_names, score_answer, total
from ..models.feature_store import FeatureStore, open_store
from ..preprocessing.teacher_labels import labelled_by_teacher
from ..runs.adapters import run_of
from ..system.console import counted, progress, say, warn
from .answer_store import opened_stores
from .cached_generator import CachedGenerator, Shown, Work
from .linear_probe import LinearProbe, projected
from .scores import (
    BASELINES,
    VARIANTS,
    Prediction,
    Scores,
    by_class,
    by_confidence,
    by_field_confidence,
    class_names,
    groups_of,
    score_prediction,
)

MOST_CHUNK_ROWS = 64


@dataclass(frozen=True)
class EvalOptions:
    """Holds what a user may ask of an evaluation."""

    max_rows: int | None = None
    max_tokens: int | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    constraint: OutputConstraint | None = None  # None keeps to the schema or the classes of the adapter's run

    def __post_init__(self) -> None:
        if any(limit is not None and limit < 1 for limit in (self.max_rows, self.max_tokens)):
            raise InputError("--max-rows and --max-tokens must be at least 1.")
        check_names(self.metrics)

    def sample(self, count: int) -> list[int]:
        """Returns the indices of the rows to score, out of `count`."""
        return sorted(np.random.default_rng(0).permutation(count)[: self.max_rows].tolist())


def score(model: LoadedModel, examples: Sequence[Example], config: TrainConfig, options: EvalOptions) -> Scores:
    """Scores every variant. A model with no adapter is its own base, and is run only once."""
    variants = VARIANTS if model.spec.tuning else VARIANTS[1:]
    scored = answered(examples)
    predictions = predictions_of(model, scored, config, options, variants)
    for row in () if model.spec.tuning else predictions:
        row.add("base", Answer(row.answers["tuned"], row.confidences["tuned"], "tuned" in row.truncated))
        row.scores["base"] = row.scores["tuned"]
    if not any(example.conversation.is_unchecked for example in examples):
        _add_baselines(predictions, model, config)
        _add_teacher(predictions, [scored[row] for row in options.sample(len(scored))], model, options)
    names = class_names(predictions, (options.constraint or OutputConstraint()).choices or model.spec.metadata.classes)
    groups = groups_of(predictions)
    totals = {variant: total([row.scores[variant] for row in predictions], groups) for variant in predictions[0].scores}
    for variant, own in totals.items():
        extras = by_class(predictions, variant, names) if names and variant in VARIANTS else {}
        extras |= {"by_confidence": by_confidence(predictions)} if variant == "tuned" else {}
        if variant == "tuned" and "fields" in own:
            extras["by_field_confidence"] = by_field_confidence(predictions)
        own |= {name: value for name, value in extras.items() if name not in own}  # a user's metric keeps its name
    baselines = {name: totals[name] for name in BASELINES if name in totals}
    return Scores(
        totals["base"],
        totals["tuned"],
        totals.get("swapped"),
        predictions,
        baselines=baselines,
        teacher=totals.get("teacher"),
    )


def _add_baselines(predictions: Sequence[Prediction], model: LoadedModel, config: TrainConfig) -> None:
    """Has the linear probe of the model's run answer the rows too, if they are what it was fitted for."""
    spec = model.spec
    run = run_of(spec.adapter.folder) if spec.adapter and spec.has_trained_budgets else None
    probe = LinearProbe.load(run[0]) if run else None
    if probe is None or not all(row.images and row.question.strip() == spec.metadata.question for row in predictions):
        return
    with model.untuned(vision_only=True) as base:
        engine = base.for_inference(open_store(config))
        engine.prefetch_images(image for row in predictions for image in row.images)
        for row in predictions:
            mean = np.array(projected(engine, row.images).astype(mx.float32).mean(axis=0))
            for name, answer in zip(BASELINES, (*probe.answers(mean[None]), probe.classes[0])):
                row.answers[name] = answer
                row.scores[name] = {"exact_match": score_answer(answer, row.references, {})["exact_match"]}


def _add_teacher(
    predictions: Sequence[Prediction], examples: Sequence[Example], model: LoadedModel, options: EvalOptions
) -> None:
    """Scores the answers of a distilled run's teacher too, if the run has kept them for all of these rows."""
    spec, builder = model.spec, model.spec.example_builder
    run = run_of(spec.adapter.folder) if spec.adapter and spec.metadata.objective.needs_teacher else None
    labelled = labelled_by_teacher(run[0], examples, builder) if run else {}
    for row, example in zip(predictions, examples) if len(labelled) == len(examples) else ():
        row.answers["teacher"] = references_of(labelled[example].conversation)[0]
        row.scores["teacher"] = score_prediction(row, "teacher", example, builder.image_processor, options.metrics)
        row.boxes.pop("teacher", None)  # which are not drawn


def predictions_of(
    model: LoadedModel, examples: Sequence[Example], config: TrainConfig, options: EvalOptions, variants: Sequence[str]
) -> list[Prediction]:
    """Scores each row under each variant.

    The loss covers every answer of a row. The last answer is also generated, given the true history.
    """
    if not examples:
        raise InputError("This run held out no rows, so there is nothing to score. Give held-out data.")
    model.spec.require_answers()
    examples = answered(examples)
    examples = [examples[row] for row in options.sample(len(examples))]
    limit = options.max_tokens or room_for_answers(examples)
    rows = (example.conversation for example in examples)
    constraint = options.constraint or OutputConstraint.remembered(model.spec.metadata, rows)
    generator = Generator(model.spec.example_builder, constraint, limit, config.max_memory_gb)
    shown, order = shown_to(variants, examples, generator)
    questions, own = zip(*shown["tuned"])
    InferencePlan.now(model.engine, config.max_memory_gb).require_room_for(own, questions, limit)

    predictions = [_empty_prediction(example, list(shown)) for example in own]
    image_processor, features = generator.example_builder.image_processor, open_store(config)

    def add(cached: CachedGenerator, row: int, variant: str) -> None:
        prediction, (question, example) = predictions[row], shown[variant][row]
        prediction.add(variant, cached.answer(question))
        sequences = cached.log_probabilities(example)
        losses = -np.concatenate(sequences)
        scores = score_prediction(prediction, variant, example, image_processor, options.metrics)
        prediction.scores[variant] = {"loss": (float(losses.sum()), len(losses)), **scores}
        prediction.log_probabilities.extend(sequences if variant == "tuned" else ())

    with opened_stores(model, config, ["tuned", "base"] if "base" in shown else ["tuned"]) as stores:
        tuned, *bases = (CachedGenerator(generator, store) for store in stores)
        tuned_variants = [variant for variant in shown if variant != "base"]
        rows_of_tuned = {row: [shown[variant][row] for variant in tuned_variants] for row in order}
        with closing(_computed(tuned, rows_of_tuned, model, features)) as done:
            for row in done:  # as they come, so that a faulty metric is found early
                for variant in tuned_variants:
                    add(tuned, row, variant)
        for base in bases:
            rows_of_base = {row: [shown["base"][row]] for row in order}
            # All of them first, so that no metric is called while the model's adapters are off.
            for row in list(_computed(base, rows_of_base, model, features, is_base=True)):
                add(base, row, "base")
    return predictions


def shown_to(
    variants: Sequence[str], examples: Sequence[Example], generator: Generator
) -> tuple[dict[str, list[Shown]], list[int]]:
    """Returns the rows as each variant sees them, and the order to score them in. One picture cannot be swapped."""

    def shown(example: Example, images: Sequence[PlacedImage]) -> Shown:
        example = with_images(example, images, generator.example_builder)
        return Shown(question_of(example, generator), example)

    swapper, own = _ImageSwapper(examples), [shown(example, example.images) for example in examples]
    found = {variant: own for variant in variants if variant != "swapped"}
    if "swapped" in variants and len(swapper.images) > 1:
        found["swapped"] = [shown(example, swapper.replacements(example)) for _, example in own]
    return found, sorted(range(len(own)), key=lambda row: swapper.places_of(own[row].example))


def _computed(
    cached: CachedGenerator,
    rows: Mapping[int, Sequence[Shown]],
    model: LoadedModel,
    features: FeatureStore | None,
    is_base: bool = False,
) -> abc.Generator[int, None, None]:
    """Yields each row once its results are in the store. A model that has nothing left to compute is not set up."""
    order, name = list(rows), "base" if is_base or not model.spec.tuning else "tuned"

    def missing(indices: Sequence[int]) -> Work:
        return cached.missing([shown for index in indices for shown in rows[index]])

    new = {row: None for row in order if missing([row])}
    if len(new) < len(order):
        say(f"The cache has the {name} model's results for {len(order) - len(new):,} of {counted(len(order), 'row')}.")
    yield from (row for row in order if row not in new)
    if not new:
        return
    parts = list(chunks(list(new), min(max(len(new) // 10, ROWS_AT_ONCE), MOST_CHUNK_ROWS)))
    with (
        model.untuned() if is_base else nullcontext(model.engine) as whole,
        progress(total=len(new), desc=f"Evaluating the {name} model", unit="row", smoothing=0, leave=False) as bar,
    ):
        engine = whole.for_inference(features)
        for part, upcoming in pairwise([*parts, []]):
            engine.prefetch(shown.example for row in (*part, *upcoming) for shown in rows[row])
            cached.compute(engine, missing(part))
            bar.update(len(part))
            yield from part
    del whole, engine  # they may hold a second copy of the weights
    mx.clear_cache()


def answered(examples: Sequence[Example]) -> list[Example]:
    """Keeps the examples that have a reference answer. Those of RL or distillation may have none."""
    kept = [example for example in examples if example.conversation.is_answered]
    if examples and not kept:
        raise InputError(
            "These rows have no answers to score against. A run's report has the reward, or the agreement with its "
            "teacher, on those that it held out. To score, compare or audit, give --data that has answers, or name "
            "their column with --columns answer=NAME."
        )
    if len(kept) < len(examples):
        warn(f"Left out {counted(len(examples) - len(kept), 'row')} with no answer to score against.")
    return kept


def room_for_answers(examples: Sequence[Example]) -> int:
    """Returns a token limit that is enough for a wordier answer, but not for a base model's essay."""
    return 2 * max(sequence.targets for example in examples for sequence in example.sequences) + 16


def with_images(example: Example, images: Sequence[PlacedImage], example_builder: ExampleBuilder) -> Example:
    """Returns the example with these images in place of its own. Of a preference pair, it keeps the chosen side."""
    row = example.conversation.with_images([image.source] for image in images)  # a video may replace a picture
    transcripts = example_builder.renderer.transcripts(row.turns)
    images = example_builder.fitted_to(transcripts[-1], images)  # a replacement may be far larger
    return Example(row, tuple(example_builder.renderer.tokenize(item, images) for item in transcripts))


def question_of(example: Example, generator: Generator) -> Question:
    *history, answer = example.conversation.turns
    return generator.question(example.conversation.where, history, example.images, answer.thinks)


def _empty_prediction(example: Example, variants: Sequence[str]) -> Prediction:
    conversation = example.conversation
    question = next((turn.text for turn in reversed(conversation.turns) if turn.role == "user"), "")
    answers, references = dict.fromkeys(variants, ""), references_of(conversation)  # which fixes the variants' order
    return Prediction(
        str(conversation.where), question, references, example.images, answers, {name: {} for name in variants}
    )


class _ImageSwapper:
    """Picks the images of the swapped variant, from a shuffled ring of the distinct ones.

    Rows are scored in the ring's order, so that a chunk's replacements are mostly its own images.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        distinct = list({image.info.digest: image for example in examples for image in example.images}.values())
        self.images = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))]
        self._places = {image.info.digest: index for index, image in enumerate(self.images)}
        self._kinds = [[n for n, image in enumerate(self.images) if image.is_video == kind] for kind in (False, True)]

    def places_of(self, example: Example) -> list[int]:
        return [self._places[image.info.digest] for image in example.images]

    def replacements(self, example: Example) -> list[PlacedImage]:
        """Replaces each image with the next in the ring, of its own kind and from another row where there is one."""
        own, replacements = self.places_of(example), []
        for place in own:
            alike = self._kinds[self.images[place].is_video]
            ring = alike if any(other not in own for other in alike) else range(len(self.images))
            start = bisect_left(ring, place)
            later = [ring[(start + step) % len(ring)] for step in range(1, len(set(own)) + 1)]
            replacements.append(self.images[next((other for other in later if other not in own), later[0])])
        return replacements
