import pytest

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.plan import lr_factor, rehearsals_and_batch_size
from clickmill.schema.columns import TableSpec


def test_automatic_batch_sizes():
    config = TrainConfig(rehearsals=0)
    sizes = [
        rehearsals_and_batch_size(config, rows, [])[1]
        for rows in (1, 100_000, 5_000_000, 4 * 10**9)
    ]
    assert sizes == [32, 256, 2048, 65_536]


def test_a_schedule_in_steps():
    config = TrainConfig(warmup_steps=4, decay_start=6, decay_steps=4)
    factors = [lr_factor(config, step, 1000) for step in range(11)]
    expected = [1 / 4, 2 / 4, 3 / 4, 1, 1, 1, 9 / 16, 4 / 16, 1 / 16, 0, 0]
    assert factors == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "rows", "values", "expected"),
    [
        ({}, 100_000, 1, (3, 512)),
        ({}, 400_000, 1, (1, 512)),
        ({}, 5_000_000, 1, (0, 2048)),
        ({}, 100_000, 10**9, (0, 256)),
        ({"epochs": 9}, 100_000, 1, (1, 256)),
        ({"batch_size": 64}, 100_000, 1, (0, 64)),
        ({"warmup_steps": 0}, 100_000, 1, (0, 256)),
        ({"decay_start": 150, "decay_steps": 40}, 100_000, 1, (0, 256)),
        ({"max_steps_per_epoch": 10}, 100_000, 1, (0, 256)),
        ({"validate_every": 10}, 100_000, 1, (3, 512)),
        ({"rehearsals": 0}, 100_000, 1, (0, 256)),
        ({"batch_size": 64, "rehearsals": 2}, 5_000_000, 10**9, (2, 64)),
    ],
)
def test_rehearsals_are_for_few_rows_and_small_tables(settings, rows, values, expected):
    tables = [TableSpec("C1", rows=values, dim=1, features=("C1",))]
    assert rehearsals_and_batch_size(TrainConfig(**settings), rows, tables) == expected
