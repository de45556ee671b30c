"""A network and its objective treat each label by its kind."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from clickmill.config.recipe import Recipe
from clickmill.labels import binary
from clickmill.modeling.networks.network import Network, Objective

SQUARED = replace(
    binary.KIND,
    dtype=np.float32,
    link=float,
    activation=nn.Identity,
    loss=lambda: nn.MSELoss(reduction="none"),
)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_each_label_has_the_prior_the_activation_and_the_loss_of_its_kind():
    recipe, labels = Recipe(), [(binary.KIND, 0.2), (binary.KIND, 0.5), (SQUARED, 30.0)]
    network = Network(recipe.model, 1, 2, labels).eval()
    for weight in network.parameters():
        nn.init.zeros_(weight)
    inputs, script = network.zero_inputs(1), torch.jit.script(network)
    assert script.outputs(script(inputs))[0].tolist() == pytest.approx([0.2, 0.5, 30])
    objective = Objective(network, recipe, bf16=False)
    total, main, _ = objective(inputs, torch.tensor([[1.0, 0.0, 33.0]]), torch.ones(1, 3))
    assert main.item() == pytest.approx(-np.log(0.2))
    assert total.item() == pytest.approx(-np.log(0.2) - np.log(0.5) + 9)
