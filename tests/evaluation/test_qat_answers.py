"""Stored answers and log-probabilities tell a quantization-aware model from a plain one with the same tensors."""

import math

import pytest
from support.ours import metrics, train
from support.rows import picture

PAIRS = [{"image": picture(56, 56, n), "question": "What?", "chosen": "a dog", "rejected": "a cat"} for n in range(2)]


def test_dpos_reference_is_the_quantized_start_even_after_a_plain_run(tiny):
    for name, is_aware in (("plain", False), ("aware", True)):
        trainer = train(tiny("qwen2_vl"), PAIRS, algorithm="dpo", iters=1, qat=is_aware, output_path=name)
        assert metrics(name)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
        assert ("quantization-aware for 4 bits" in trainer.check().tuning) == is_aware
