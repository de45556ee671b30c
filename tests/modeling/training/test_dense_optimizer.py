import copy

import pytest
import torch
from torch import nn

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.learner import DenseOptimizer

TORCHS = {
    "adam": lambda weights: torch.optim.Adam(weights, eps=1e-4, fused=True),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, eps=1e-4),
    "sgd": torch.optim.SGD,
}


@pytest.mark.parametrize("kind", TORCHS)
def test_weights_and_state_equal_those_of_torchs_classes(kind):
    """The second layer is never used, and so has no gradient."""
    torch.manual_seed(0)
    ours = nn.ModuleList([nn.Linear(5, 3), nn.Linear(3, 1)])
    theirs = copy.deepcopy(ours)
    optimizer = DenseOptimizer(TrainConfig(dense_optimizer=kind, epsilon=1e-4), ours)
    expected = TORCHS[kind](theirs.parameters())
    for lr in (0.1, 0.3, 0.01):
        rows = torch.randn(8, 5)
        for layers in (ours, theirs):
            layers[0](rows).square().sum().backward()
        optimizer.step(lr)
        expected.param_groups[0]["lr"] = lr
        expected.step()
        expected.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for name, weight in theirs.named_parameters():
        for part, tensor in expected.state[weight].items():
            assert torch.equal(optimizer.state[f"{name}.{part}"], tensor)
