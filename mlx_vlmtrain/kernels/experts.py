"""This module multiplies each row by the matrix of the expert that it was routed to."""

import mlx.core as mx

from . import device
from .quantized import Packed


def plain_expert_product(x: mx.array, weight: mx.array, experts: mx.array) -> mx.array:
    return mx.einsum("ri,roi->ro", x, weight[experts])


def expert_product(x: mx.array, weight: mx.array | Packed, experts: mx.array) -> mx.array:
    """Returns each row of `x` (rows, inputs) times its expert's matrix, as (rows, outputs).

    `weight` is (all experts, outputs, inputs), and `experts` is (rows,) in rising order. So the rows of one expert lie
    together, and its matrix is read once. A quantized weight is never unpacked, in either pass.
    """
    rows = x[:, None]
    if isinstance(weight, Packed):
        size, bits, mode = weight.quantization
        settings = {"rhs_indices": experts, "group_size": size, "bits": bits, "mode": mode, "sorted_indices": True}
        return mx.gather_qmm(rows, weight.weight, weight.scales, weight.biases, **settings).squeeze(1)  # type: ignore[arg-type]
    dtype = device.gathered_dtype(x.dtype)
    matrices = weight.astype(dtype).swapaxes(1, 2)
    return (
        mx.gather_mm(rows.astype(dtype), matrices, rhs_indices=experts, sorted_indices=True).squeeze(1).astype(x.dtype)
    )
