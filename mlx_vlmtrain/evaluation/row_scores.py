"""The scores of one row's answer, be it text or boxes."""

from collections.abc import Mapping

from ..data.example import Example
from ..data.grounding import read_boxes
from ..data.image_processor import ImageProcessor
from ..errors import InputError
from ..metrics.answers import Metric, Ratio, score_answer
from ..metrics.boxes import score_boxes
from .scores import Prediction


def score_prediction(
    prediction: Prediction,
    variant: str,
    example: Example,
    image_processor: ImageProcessor,
    metrics: Mapping[str, Metric],
) -> dict[str, Ratio]:
    """A detection row's boxes are read in the geometry of the image that was shown, and kept in `prediction`."""
    answer, truth = prediction.answers[variant], example.conversation.annotation
    if truth is None or truth.inline:
        return score_answer(answer, prediction.references, metrics)
    found = read_boxes(answer, example.images[0], image_processor)
    prediction.boxes.update({"reference": list(truth.boxes), variant: found})
    scores = score_boxes(found, truth)
    taken = [name for name in metrics if name in scores]
    if taken:
        raise InputError(f"The name {taken[0]!r} in metrics belongs to a score of detection rows. Choose another.")
    return scores | score_answer(answer, prediction.references, metrics, by_field=False)
