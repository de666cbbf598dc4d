"""One fixed question about one small picture, put to the base, the tuned model and the export."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from PIL import Image

from ..config import DEFAULT_MAX_SEQ_LENGTH
from ..data.example import Example
from ..ingest import read
from ..loader import LoadedModel
from ..models.pretrained.pretrained import Pretrained
from ..preprocessing.prepare import prepare_all

IMAGE_TOKENS = 64
_QUESTION = "What is in the image?"
_ANSWER = "It is a photo of red, green and blue bands, with no text and 0 people in it."


def probe_example(pretrained: Pretrained) -> Example:
    """Every network gets the same tokens and pixels, so what differs is the weights alone."""
    example_builder = pretrained.example_builder(
        DEFAULT_MAX_SEQ_LENGTH, max(IMAGE_TOKENS, pretrained.image_processor.fewest_image_tokens)
    )
    y, x = np.indices((224, 224))
    picture = Image.fromarray(np.stack([x, y, 4 * (x + y) % 256], axis=-1).astype(np.uint8))
    source = read([{"image": picture, "question": _QUESTION, "answer": _ANSWER}])
    return prepare_all(source, example_builder, None).examples[0]


def probe_logits(model: LoadedModel, probe: Example) -> np.ndarray:
    """(answer tokens, vocabulary)"""
    return np.array(model.engine.for_inference().logits(probe).astype(mx.float32))


@dataclass(frozen=True)
class Comparison:
    logit_difference: float
    tuning_survived: float | None
    noise: float | None


def compare(base: np.ndarray, tuned: np.ndarray, exported: np.ndarray, control: np.ndarray | None = None) -> Comparison:
    """Splits the export's change into a part along the tuning's change, and the rest.

    `control` is from the base quantized as the export was. Without it, rounding could pass for the tuning.
    """
    difference = float(np.abs(exported - tuned).max())
    wanted, found = _centred(tuned - base), _centred(exported - base)
    size = np.linalg.norm(wanted)
    # Below this, the change is float32's own rounding: a new DoRA adapter, for one, is not exactly the identity.
    if size <= 1e-5 * np.linalg.norm(_centred(base)):
        return Comparison(difference, None, None)
    share = np.vdot(found if control is None else _centred(exported - control), wanted) / size**2
    survived = max(1 - abs(1 - float(share)), 0.0)  # only noise can overshoot, so that is a miss too
    return Comparison(difference, survived, float(np.linalg.norm(found - share * wanted) / size))


def _centred(logits: np.ndarray) -> np.ndarray:
    """Adding one number to all of a token's logits changes nothing."""
    wide = logits.astype(np.float64)
    return wide - wide.mean(axis=-1, keepdims=True)
