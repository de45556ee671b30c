"""Comparing trainings whose rounding differs.

A ReLU whose input is 0 but for rounding passes its gradient in one training and not in the other,
and the two then drift apart, on one CPU and not on the next. Plain PyTorch does the same when the
last digit of its learning rate changes. So these comparisons give ReLU a gradient without a jump.
Comparisons bit for bit, and tests of how well a model learns, pass ``real_relu=True``.
"""

from unittest import mock

from torch import nn


def relu(values):
    smooth = nn.functional.softplus(values, beta=50)
    return values.relu().detach() + (smooth - smooth.detach())


def without_kinks():
    return mock.patch.object(nn.ReLU, "forward", lambda self, values: relu(values))
