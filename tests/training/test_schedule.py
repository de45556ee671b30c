import pytest

from clickmill.training.config import TrainConfig
from clickmill.training.schedule import automatic_batch_size, choose_length, rate_factor


def test_automatic_batch_sizes():
    sizes = [automatic_batch_size(rows) for rows in (1, 100_000, 5_000_000, 4 * 10**9)]
    assert sizes == [32, 256, 2048, 65_536]


def test_a_schedule_in_steps():
    config = TrainConfig(warmup_steps=4, decay_start=6, decay_steps=4)
    factors = [rate_factor(config, step, 1000) for step in range(11)]
    expected = [1 / 4, 2 / 4, 3 / 4, 1, 1, 1, 9 / 16, 4 / 16, 1 / 16, 0, 0]
    assert factors == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "rows", "warm", "expected"),
    [
        ({}, 100_000, False, (3, 512)),
        ({}, 400_000, False, (1, 512)),
        ({}, 5_000_000, False, (0, 2048)),
        ({"epochs": 9}, 100_000, False, (1, 256)),
        ({"batch_size": 64}, 100_000, False, (0, 64)),
        ({"batch_size": 64, "rehearsals": 2}, 5_000_000, False, (2, 64)),
        ({"rehearsals": 0}, 100_000, False, (0, 256)),
        ({"rehearsals": 2}, 100_000, True, (0, 256)),
    ],
)
def test_rehearsals_are_for_few_rows_and_fresh_starts(settings, rows, warm, expected):
    assert choose_length(TrainConfig(**settings), rows, warm) == expected
