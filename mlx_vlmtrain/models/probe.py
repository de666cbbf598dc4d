"""This module defines a linear probe that is written into the projector.

A VLM classifies worse than its own image features allow (Zhang et al., 2024, arXiv:2405.18415), and a classifier
does best if its head is fitted before the rest is tuned (LP-FT: Kumar et al., 2022, arXiv:2202.10054). A VLM has no
such head. So each image feature gets the embeddings of the classes' names added to it, each weighted by the probe's
score for that class, and the decoder only has to learn to read them. training/probe.py finds the two matrices.
"""

from typing import NamedTuple

import mlx.core as mx


class WrittenProbe(NamedTuple):
    """Maps features to `features + features @ read @ write`.

    It is kept beside the projector, so that cached features stay valid. Files for other programs have it merged into
    the projector's last layer, which computes the same.
    """

    read: mx.array  # (width, classes): from a feature to the classes' scores
    write: mx.array  # (classes, width): from the scores to a mix of the classes' names

    def __call__(self, features: mx.array) -> mx.array:
        """Changes the first width of each feature. Further widths are for deeper layers, and are left as they are."""
        first, deeper = features[..., : len(self.read)], features[..., len(self.read) :]
        # In float32, since a score is a small difference of large terms.
        first = (first + first.astype(mx.float32) @ self.read @ self.write).astype(features.dtype)
        return mx.concatenate([first, deeper], axis=-1) if deeper.size else first

    def merged(self, name: str, tensor: mx.array) -> mx.array:
        """Returns a tensor of the projector's last layer with this map in it. A `weight` is (outputs, inputs)."""
        tensor = tensor.astype(mx.float32)
        return self(tensor.T).T if name.endswith(".weight") else self(tensor)
