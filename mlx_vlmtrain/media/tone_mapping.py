"""HDR frames in the colours of an ordinary screen, by the steps of ITU-R BT.2100 and BT.2408.

An iPhone records HLG in BT.2020's colours. Taken for ordinary video, such a frame looks grey and flat.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

PQ, HLG = 16, 18  # FFmpeg's numbers for the two transfer functions, which are those of ITU-T H.273
_WHITE = 203  # nits, of white paper
_KNEE = 0.75  # of that. Brighter light is compressed, so that highlights keep some detail
_POINTS = 33  # on each axis of the table
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def tone_mapped(image: Image.Image, transfer: int) -> Image.Image:
    return image.filter(_table(transfer)) if transfer in (PQ, HLG) else image


@cache
def _table(transfer: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, _POINTS)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], axis=-1)  # red varies fastest
    nits = _pq_light(signal) if transfer == PQ else _hlg_light(signal)
    light = (nits / _WHITE @ _TO_BT709.T).clip(min=0)
    brightest = light.max(axis=-1, keepdims=True).clip(min=_KNEE)  # all three are scaled alike, which keeps the hue
    light *= (_KNEE + (1 - _KNEE) * np.tanh((brightest - _KNEE) / (1 - _KNEE))) / brightest
    return ImageFilter.Color3DLUT(_POINTS, (light ** (1 / 2.4)).astype(np.float32))  # type: ignore[arg-type]


def _pq_light(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_light(signal: np.ndarray) -> np.ndarray:
    """Returns it for a screen of 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2
