"""The local tables' lookups and updates, on a CPU and as on a GPU, beside plain arithmetic."""

from types import SimpleNamespace

import pytest
import torch

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.local.gpu import StaticUpdate
from clickmill.modeling.training.local.kernels import Kernels
from clickmill.modeling.training.local.local_model import Gradients, LocalTables
from clickmill.schema.columns import TableSpec

EPSILON, ROWS = 1e-3, (1, 7, 20_000, 300)
#: The table that each feature reads.
READS = (0, 1, 2, 1, 3, 1)


def make_tables(config, dim, slots):
    features = torch.repeat_interleave(torch.tensor(slots))
    reads = torch.tensor(READS)[features]
    encoder = SimpleNamespace(
        bag_slots=slots,
        has_lists=max(slots) > 1,
        slot_bags=lambda: features,
        slot_tables=lambda: reads,
    )
    specs = [
        TableSpec(str(n), rows, dim, (), int((reads == n).sum())) for n, rows in enumerate(ROWS)
    ]
    tables = LocalTables(config, specs, encoder, torch.device("cpu"))
    tables.weights.normal_()
    return tables


def random_rows(tables, size):
    sizes = torch.tensor(ROWS)[tables.slot_tables]
    indices = torch.randint(2**30, (size, len(sizes))) % sizes
    if tables.has_lists:
        indices[torch.rand(indices.shape) < 0.4] = -1
    return tables.rows(indices)


def pooled(tables, weights, rows):
    members = torch.nn.functional.one_hot(tables.slot_bags).T.to(weights.dtype)
    return members @ (weights[rows] * (rows >= 0).unsqueeze(2))


def with_kernels(tables, config, rows, gradient, lr):
    halves = map(Gradients, (None, None), rows.tensor_split(2), gradient.tensor_split(2))
    for call in Kernels(tables, EPSILON).updates([*halves], lr):
        call()


def with_fixed_shapes(tables, config, rows, gradient, lr):
    StaticUpdate(tables, config, EPSILON, compiled=False)(rows, gradient, torch.tensor(lr))


CASES = [
    (16, [1] * 6, 1, torch.float32),
    (16, [1] * 6, 2000, torch.bfloat16),
    (7, [1, 1, 1, 4, 2, 9], 33, torch.float32),
    (32, [1, 1, 5, 1, 1, 3], 700, torch.bfloat16),
    (1, [2, 1, 1, 1, 1, 1], 500, torch.float32),
]


@pytest.mark.parametrize(("dim", "slots", "size", "dtype"), CASES)
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adagrad", "sgd"])
@pytest.mark.parametrize("update", [with_kernels, with_fixed_shapes])
def test_an_update_equals_autograds_on_whole_tables(update, optimizer, dim, slots, size, dtype):
    torch.manual_seed(size)
    config = TrainConfig(table_optimizer=optimizer)
    tables = make_tables(config, dim, slots)
    used = slice(tables.starts[-1])
    expected, sums = tables.weights[used].double(), tables.sums[used].double()
    for lr in (0.5, 0.1, 0.3):
        rows, gradient = random_rows(tables, size), torch.randn(size, len(READS), dim).to(dtype)
        update(tables, config, rows, gradient, lr)
        leaf = expected.clone().requires_grad_()
        (change,) = torch.autograd.grad(pooled(tables, leaf, rows), leaf, gradient.double())
        if optimizer != "sgd":
            squares = change.square()
            if optimizer == "rowwise_adagrad":  # As in FBGEMM, which pads a row with zeros.
                squares = torch.nn.functional.pad(squares, (0, -dim % 4)).mean(dim=1, keepdim=True)
            sums += squares
            change /= sums.sqrt() + EPSILON
        expected -= lr * change
    torch.testing.assert_close(tables.weights[used], expected.float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tables.sums[used], sums.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("dim", "slots", "size", "dtype"), CASES)
def test_both_lookups_add_up_the_filled_slots(dim, slots, size, dtype):
    torch.manual_seed(size)
    tables = make_tables(TrainConfig(), dim, slots)
    rows, kernels = random_rows(tables, size), Kernels(tables, EPSILON)
    exact = kernels.look_up(rows, torch.float32)
    for found in (exact, tables.look_up(rows)):
        torch.testing.assert_close(found, pooled(tables, tables.weights, rows))
    assert torch.equal(kernels.look_up(rows, dtype), exact.to(dtype))


def test_the_kernel_refuses_a_row_outside_the_tables():
    tables = make_tables(TrainConfig(), 16, [1] * 6)
    with pytest.raises(IndexError, match="outside the tables"):
        Kernels(tables, EPSILON).look_up(torch.full((2, 6), len(tables.weights)), torch.float32)
