"""Slower checks of a whole run, on a few families."""

import numpy as np
import pytest
from support.consumers import row_for_mlx_vlm
from support.mlx_vlm_oracle import mlx_vlm_logits
from support.oracle import Oracle
from support.ours import losses, train, tuned
from support.rows import picture, row
from support.tiny import FAMILIES

from mlx_vlmtrain import Collator, load

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize("train_type", ["lora", "dora", "full"])
def test_adapter_loads_in_mlx_vlm(tiny, family, train_type):
    item = row_for_mlx_vlm(family)
    model = tuned(tiny(family), train_type=train_type, train_projector=True, train_vision=train_type == "lora")
    model.save_adapter("adapter")
    ((inputs, first),) = Oracle(tiny(family)).turns(item)
    theirs = mlx_vlm_logits(tiny(family), inputs, "adapter")[first - 1 : -1]
    ours = np.array(model.network.head(model.network(Collator(model)([item]))))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert np.abs(losses(model, [item]) - losses(load(tiny(family)), [item])).max() > 0.05


@pytest.mark.first_case
def test_learns_from_the_image_and_stops(tiny, family):
    red, blue = picture(64, 64, 1), picture(64, 64, 2)
    rows = [row([red, "Colour?"], "red"), row([blue, "Colour?"], "blue")]
    model = train(tiny(family), rows, iters=40, learning_rate=1e-2).model
    assert [model.generate("Colour?", [image]) for image in (red, blue)] == ["red", "blue"]
