"""A ReLU with a smooth gradient, for comparing trainings whose rounding differs.

A ReLU whose input is 0 but for rounding passes its gradient in one training and not in the other,
and the two then drift apart, on one CPU and not on the next. Plain PyTorch does the same when the
last digit of its learning rate changes. So tests that hold other ranks, back ends or kernels to a
tight tolerance are marked ``compares_roundings``. All other tests train with the real ReLU.
"""

from unittest import mock

import pytest
from torch import nn

compares_roundings = pytest.mark.usefixtures("with_smooth_relu")


def relu(values):
    smooth = nn.functional.softplus(values, beta=50)
    return values.relu().detach() + (smooth - smooth.detach())


def without_kinks():
    return mock.patch.object(nn.ReLU, "forward", lambda self, values: relu(values))
