"""The sigmoid. MLX's exponential is scalar on a CPU, about 20 times slower than NumPy's."""

from typing import Any

import mlx.core as mx
import numpy as np

from . import device


def plain_sigmoid(x: mx.array) -> mx.array:
    return 1 / (1 + mx.exp(-x))


def sigmoid(x: mx.array) -> mx.array:
    if device.on_gpu() or x.dtype != mx.float32:
        return mx.sigmoid(x)
    return _numpy_sigmoid(x) if device.prefers_numpy(x) else _power_sigmoid(x)


def _numpy_sigmoid(x: mx.array) -> mx.array:
    result = -x
    view = np.array(result, copy=False)
    with np.errstate(over="ignore"):
        np.exp(view, out=view)
    view += 1
    np.reciprocal(view, out=view)
    return result


# Under a gradient NumPy is out of reach, but MLX's `power` is still twice as fast as its `exp`.
_power_sigmoid: Any = mx.custom_function(lambda x: 1 / (1 + mx.power(1 / np.e, x)))
_power_sigmoid.vjp(lambda _, cotangent, y: cotangent * y * (1 - y))
