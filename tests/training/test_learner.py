"""The engine and the learner, with no plan, folder or Trainer."""

import numpy as np
import pytest
from support.ours import complete, log_probabilities, losses
from support.rows import picture, ragged_rows, row

from mlx_vlmtrain import TrainConfig, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.inference.sampler import SamplingParams
from mlx_vlmtrain.ingest import read
from mlx_vlmtrain.memory.footprint import Footprint
from mlx_vlmtrain.memory.planning import MemoryPlan
from mlx_vlmtrain.objectives.base import Datum
from mlx_vlmtrain.objectives.sft import SFTLoss
from mlx_vlmtrain.preprocessing.prepare import prepare_all
from mlx_vlmtrain.training.distributed import ProcessGroup
from mlx_vlmtrain.training.learner import Learner, Loss
from mlx_vlmtrain.training.loss_terms import LossTerms


def test_a_learner_learns_from_answers_that_were_sampled(tiny):
    model, config, image = load(tiny("qwen2_vl")), TrainConfig(), picture(56, 56)
    model.add_adapters()
    engine, example_builder = loaded_of(model).engine, loaded_of(model).spec.example_builder
    known = prepare_all(read(ragged_rows()), example_builder, None).examples
    memory = MemoryPlan(Footprint(engine.network), engine.image_processor, known, config)
    learner = Learner(engine, Loss(SFTLoss(config), LossTerms([])), memory, ProcessGroup(1), config)

    (asked,) = prepare_all(read([row([image, "Colour?"], "?")]), example_builder, None).examples
    prompt = example_builder.prompt(asked.conversation.turns[:-1], asked.images)
    answers = complete(engine, [prompt] * 3, SamplingParams(max_tokens=4, temperature=1))
    rows = [row([image, "Colour?"], example_builder.renderer.vocabulary.decode(tokens)) for tokens in answers]
    examples = prepare_all(read(rows), example_builder, None).examples

    before = losses(model, rows)
    found = log_probabilities(engine, examples)
    np.testing.assert_allclose(-found, before, atol=1e-5)
    gradients = learner.gradients([Datum(example) for example in examples])
    assert gradients.means["loss"] == pytest.approx(before.mean(), abs=1e-5)
    np.testing.assert_array_equal(losses(model, rows), before)  # taking gradients changes nothing
    learner.apply(gradients, {"main": 1e-2})
    assert losses(model, rows).mean() < before.mean() - 0.1
