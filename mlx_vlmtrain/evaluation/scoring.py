"""Run the three variants of a model over held-out examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.encode import Encoder
from ..data.example import Example, PlacedImage, TokenSequence
from ..engine import Engine
from ..errors import InputError
from ..generation.sampler import whole_answers
from ..loader import LoadedModel
from ..models.feature_store import FeatureStore
from ..system.console import progress
from .box_scores import score_prediction
from .metrics import Metric, Ratio, check_names, total
from .scores import Prediction, Scores
from .sizing import ScoringPlan


def score(
    model: LoadedModel,
    examples: Sequence[Example],
    store: FeatureStore | None,
    max_rows: int | None,
    max_tokens: int | None,
    metrics: Mapping[str, Metric],
    max_memory_gb: float | None,
) -> Scores:
    """The loss covers every answer of a row. The last answer is also generated, given the true history."""
    if not examples:
        raise InputError("This run held out no rows, so there is nothing to score. Give held-out data.")
    if any(limit is not None and limit < 1 for limit in (max_rows, max_tokens)):
        raise InputError("--max-rows and --max-tokens must be at least 1.")
    check_names(metrics)
    if max_rows and max_rows < len(examples):
        examples = [examples[row] for row in sorted(np.random.default_rng(0).permutation(len(examples))[:max_rows])]
    # Room for a wordier answer, but not for a base model's essay.
    limit = max_tokens or 2 * max(item.targets for example in examples for item in example.sequences) + 16
    predictions = [_blank(example) for example in examples]
    own, swapped, encoder = [example.images for example in examples], _swapped(examples), model.spec.encoder

    def run(variant: str, engine: Engine, images: Sequence[Sequence[PlacedImage]]) -> dict[str, Any]:
        shown = [_shown(example, pictures, encoder) for example, pictures in zip(examples, images)]
        # Rows about one picture go side by side, so that it is computed once.
        order = sorted(range(len(shown)), key=lambda row: [image.info.digest for image in shown[row].images])
        ordered, engine = [shown[row] for row in order], engine.for_inference(store)
        prompts = [_prompt(example, encoder) for example in ordered]
        plan = ScoringPlan(engine, ordered, prompts, limit, max_memory_gb)
        with plan.enforced():
            losses = _losses(engine, plan.groups, bar.update)
            for index, tokens in whole_answers(engine.sample(prompts, plan.sampling)):
                prediction = predictions[order[index]]
                prediction.answers[variant] = _without_reasoning(encoder.renderer.vocabulary.decode(tokens))
                scores = score_prediction(prediction, variant, ordered[index], encoder.imaging, metrics)
                prediction.scores[variant] = {"loss": losses[index], **scores}
                bar.update()
        return total([prediction.scores[variant] for prediction in predictions])

    results = 2 * len(examples) * (3 if swapped else 2)  # a loss and an answer for each row of each variant
    with progress(total=results, desc="Evaluating", unit="result", leave=False) as bar:
        with model.untuned() as untuned:
            base = run("base", untuned, own)
        del untuned  # it may be a second copy of the weights
        mx.clear_cache()
        tuned = run("tuned", model.engine, own)
        misled = run("swapped", model.engine, swapped) if swapped else None
    return Scores(base, tuned, misled, predictions)


def _shown(example: Example, images: Sequence[PlacedImage], encoder: Encoder) -> Example:
    """With these images in place of its own. Of a pair, the chosen side alone."""
    transcripts = encoder.renderer.transcripts(example.conversation.turns)
    return replace(example, sequences=tuple(encoder.renderer.tokenize(item, images) for item in transcripts))


def _prompt(example: Example, encoder: Encoder) -> TokenSequence:
    *history, answer = example.conversation.turns
    return encoder.prompt(history, example.images, answer.thinks)


def _losses(engine: Engine, groups: list[list[Example]], advance: Callable[[int], Any]) -> list[Ratio]:
    """Each example's summed loss, and its number of targets."""
    losses: list[Ratio] = []
    for group, upcoming in zip(groups, [*groups[1:], []]):
        engine.prefetch([*group, *upcoming])
        for sequences in engine.log_probabilities(group):
            values = -np.concatenate([np.array(values) for values in sequences])
            losses.append((float(values.sum()), len(values)))
        advance(len(group))
    return losses


def _blank(example: Example) -> Prediction:
    conversation = example.conversation
    question = next((turn.text for turn in reversed(conversation.turns) if turn.role == "user"), "")
    references = tuple(map(_without_reasoning, (conversation.turns[-1].text, *conversation.other_answers)))
    return Prediction(str(conversation.where), question, references, example.images, {}, {})


def _without_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


def _swapped(examples: Sequence[Example]) -> list[list[PlacedImage]] | None:
    """Each image gives way to the next in a shuffled ring, one from another row where there is one."""
    distinct = list({image.info.digest: image for example in examples for image in example.images}.values())
    if len(distinct) < 2:
        return None
    ring = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))]
    place = {image.info.digest: index for index, image in enumerate(ring)}

    def stand_in(image: PlacedImage, example: Example) -> PlacedImage:
        own = {other.info.digest for other in example.images}
        later = [ring[(place[image.info.digest] + step) % len(ring)] for step in range(1, len(own) + 1)]
        return next((other for other in later if other.info.digest not in own), later[0])

    return [[stand_in(image, example) for image in example.images] for example in examples]
