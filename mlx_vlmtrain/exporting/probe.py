"""One fixed question about one small picture, put to the base, the tuned model and the export."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from PIL import Image

from ..config import DEFAULT_MAX_SEQ_LENGTH
from ..data.collate import pack
from ..data.conversation import Turn
from ..data.media.images import image_source, inspect_image
from ..kernels import device
from ..models.features import Features
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained

IMAGE_TOKENS = 64
_QUESTION = "What is in the image?"
_ANSWER = "It is a photo of red, green and blue bands, with no text and 0 people in it."


class Probe:
    """Every network gets the same tokens and pixels, so what differs is the weights alone."""

    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained = pretrained
        encoder = pretrained.encoder(DEFAULT_MAX_SEQ_LENGTH, max(IMAGE_TOKENS, pretrained.imaging.fewest_image_tokens))
        y, x = np.indices((224, 224))
        source = image_source(Image.fromarray(np.stack([x, y, 4 * (x + y) % 256], axis=-1).astype(np.uint8)))
        (transcript,) = encoder.renderer.transcripts([Turn("user", (source, _QUESTION)), Turn("assistant", (_ANSWER,))])
        sequence = encoder.renderer.tokenize(transcript, [encoder.place(source, inspect_image(source))])
        self._packing = pack([sequence], encoder.imaging)

    def logits(self, network: Network) -> np.ndarray:
        """(answer tokens, vocabulary)"""
        with device.gradient_free():
            batch = Features(self._pretrained, network, "projector").batch(self._packing)
            return np.array(network.head(network(batch)).astype(mx.float32))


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
