"""`pack` lays out the example in its docstring as that says."""

import numpy as np
import pytest
from support.checking import pretrained

from mlx_vlmtrain.data.collate import pack
from mlx_vlmtrain.data.example import TokenSequence

START = list(range(10, 20))  # the docstring's `p p`


def sequence(question, answer):
    prompt = np.array([*START, question], np.int32)
    return TokenSequence(prompt, np.zeros(len(prompt), bool), 99, (), len(prompt), 0).continued(answer)


@pytest.mark.parametrize(
    ("share", "tokens", "offsets", "parents", "outputs"),
    [
        (False, [*START, 1, *START, 2, 4], (0, 11, 23), (None, None), [10, 21, 22]),
        (True, [*START, 1, 2, 4], (0, 10, 11, 13), (None, 0, 0), [10, 11, 12]),
    ],
)
def test_two_sequences_with_one_start(tiny, share, tokens, offsets, parents, outputs):
    packing = pack([sequence(1, [3]), sequence(2, [4, 5])], pretrained(tiny("llava")).image_processor, share)
    assert (packing.tokens.tolist(), packing.offsets, packing.parents) == (tokens, offsets, parents)
    assert (packing.output_slots.tolist(), packing.labels.tolist()) == (outputs, [3, 4, 5])
    assert packing.positions[0, outputs].tolist() == [10, 10, 11]
