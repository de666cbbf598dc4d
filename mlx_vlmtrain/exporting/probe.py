"""This module checks an export, by comparing its logits on one fixed example with the base's and the tuned model's."""

from dataclasses import dataclass
from pathlib import Path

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
    """Returns the probe. Every network gets the same tokens and pixels, so that only the weights differ."""
    example_builder = pretrained.example_builder(
        DEFAULT_MAX_SEQ_LENGTH, max(IMAGE_TOKENS, pretrained.image_processor.fewest_image_tokens)
    )
    y, x = np.indices((224, 224))
    picture = Image.fromarray(np.stack([x, y, 4 * (x + y) % 256], axis=-1).astype(np.uint8))
    source = read([{"image": picture, "question": _QUESTION, "answer": _ANSWER}])
    return prepare_all(source, example_builder, None).examples[0]


def probe_logits(model: LoadedModel, probe: Example) -> np.ndarray:
    """Returns the model's logits for the probe's answer, as (answer tokens, vocabulary)."""
    return np.array(model.engine.for_inference().logits(probe).astype(mx.float32))


@dataclass(frozen=True)
class ProbeMetrics:
    """Holds the three metrics that `ExportResult` describes."""

    logit_difference: float
    tuning_survived: float | None
    noise: float | None


def compare(
    base: np.ndarray, tuned: np.ndarray, exported: np.ndarray, control: np.ndarray | None = None
) -> ProbeMetrics:
    """Splits the export's change to the logits into a part along the tuning's change, and the rest.

    `control` is from the base quantized as the export was. Without it, rounding could pass for the tuning.
    """
    difference = float(np.abs(exported - tuned).max())
    wanted, found = _centred(tuned - base), _centred(exported - base)
    size = np.linalg.norm(wanted)
    # Below this, the change is float32's own rounding: a new DoRA adapter, for one, is not exactly the identity.
    if size <= 1e-5 * np.linalg.norm(_centred(base)):
        return ProbeMetrics(difference, None, None)
    share = np.vdot(found if control is None else _centred(exported - control), wanted) / size**2
    survived = max(1 - abs(1 - float(share)), 0.0)  # only noise can overshoot, so that is a miss too
    return ProbeMetrics(difference, survived, float(np.linalg.norm(found - share * wanted) / size))


def _centred(logits: np.ndarray) -> np.ndarray:
    """Subtracts each token's mean logit, which has no effect on its probabilities."""
    wide = logits.astype(np.float64)
    return wide - wide.mean(axis=-1, keepdims=True)


@dataclass(frozen=True)
class ExportResult:
    """Describes a finished export. Its metrics compare the reloaded export with the tuned model, on one probe.

    logit_difference  the largest difference in any logit
    tuning_survived   how much of the tuning's change to the logits the export makes too: 1 is all, and 0 is none
    noise             the size of the export's other changes, where the tuning's own is 1

    The last two are None for a tuning that does not change the probe's logits.
    """

    path: Path
    format: str
    description: str
    size_bytes: int
    logit_difference: float
    tuning_survived: float | None
    noise: float | None
    warnings: tuple[str, ...]
    address: str | None = None  # on the Hub, if it was uploaded
    remark: str = ""  # explains a choice that was made for the user, such as a wider float type

    @property
    def probe_text(self) -> str:
        how = "With the weights rounded as it holds them" if self.format == "gguf" else "Reloaded"
        difference = (
            f"{how}, its logits on a probe differ from the tuned model's by at most {self.logit_difference:.2g}."
        )
        if self.tuning_survived is None or self.noise is None:
            return difference
        return (
            f"{difference}\n"
            f"{self.tuning_survived:.0%} of the tuning survives; other changes are {self.noise:.0%} of its size."
        )

    def __str__(self) -> str:
        written = f"Wrote {self.description} to {self.path} ({self.size_bytes / 1e6:,.1f} MB)."
        uploaded = self.address and f"Uploaded it to {self.address}"
        return "\n".join(filter(None, (written, self.remark, self.probe_text, uploaded)))
