"""Compute the loss of each row of a file once, with no gradient and no cache."""

import sys

from mlx_vlmtrain import load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.preprocessing.prepare import prepare_all

if __name__ == "__main__":
    model = loaded_of(load(sys.argv[1]))
    examples = prepare_all(read(sys.argv[2]), model.spec.example_builder, None).examples
    engine = model.engine.for_inference()
    print([-values.mean().item() for values in engine.log_probabilities([engine.pack(examples)])])
