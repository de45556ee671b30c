"""The check for skew sees a dense feature in another unit, and takes no ordinary change for one."""

import pickle

import numpy as np
import pytest

from clickmill.schema.columns import Schema
from clickmill.scorer.skew import ColumnCounts

KINDS = {
    "price": lambda r, n: r.lognormal(3, 1, n).round(2),
    "long_tail": lambda r, n: r.lognormal(5, 3, n),
    "count": lambda r, n: np.floor(r.pareto(0.8, n)),
    "mostly_zero": lambda r, n: r.lognormal(2, 1, n) * (r.random(n) < 0.02),
    "mostly_missing": lambda r, n: np.where(r.random(n) < 0.9, np.nan, r.exponential(30, n)),
    "fraction": lambda r, n: r.beta(0.5, 5, n),
    "signed": lambda r, n: r.normal(0, 4, n),
    "levels": lambda r, n: r.choice([0.99, 9.99, 99.99], n),
    "flag": lambda r, n: r.random(n) < 0.3,
    "huge": lambda r, n: r.normal(1.7e12, 1e6, n),
}
LAYOUT = Schema.of("click", [*KINDS], []).layout


def drawn(rows, seed):
    random = np.random.default_rng(seed)
    return np.column_stack([kind(random, rows) for kind in KINDS.values()]).astype(np.float32)


def counted(dense):
    counts = ColumnCounts({"ids": {}}, LAYOUT, None)
    counts.add(dense, np.empty((len(dense), 0), np.int64), len(dense))
    return counts


RECORD = counted(drawn(2000, 0)).record()


def named(dense, record=RECORD):
    warning = counted(dense).skew_from(record) or ""
    return [name for name in KINDS if f" {name} seems to be in another unit" in warning]


@pytest.mark.parametrize("factor", [100, 0.01, 1000, 0.001])
def test_each_kind_of_feature_is_named_alone(factor):
    for place, name in enumerate(KINDS):
        dense = drawn(1000, place + 1)
        dense[:, place] *= factor
        assert named(dense) == [name]


def test_a_factor_of_ten_is_seen_in_a_continuous_feature():
    assert {*named(drawn(1000, 1) * 10)} >= {"price", "fraction", "signed", "huge"}


@pytest.mark.parametrize("rows", [100, 3000])
@pytest.mark.parametrize("drift", [1, 0.5, 2.5])
def test_fresh_rows_and_drift_raise_no_alarm(rows, drift):
    assert [name for seed in range(1, 100) for name in named(drawn(rows, seed) * drift)] == []


@pytest.mark.parametrize("users", [1, 2, 5])
def test_the_rows_of_a_few_users_raise_no_alarm(users):
    tables = (drawn(users, seed).repeat(200, axis=0) for seed in range(1, 200))
    assert [name for dense in tables for name in named(dense)] == []


def test_outliers_and_an_hour_after_midnight_are_no_other_unit():
    old, new = drawn(2000, 0), drawn(500, 1)
    new[:10] = 1e30
    old[:, 0], new[:, 0] = 22 + np.arange(2000) % 2, 1 + np.arange(500) % 2
    assert named(new, counted(old).record()) == []


def test_the_record_is_the_geometric_mean_however_the_rows_were_shared():
    dense = drawn(3000, 1)
    total = counted(dense[:1000])
    total.merge(pickle.loads(pickle.dumps(counted(dense[1000:]))))
    for column, found in zip(dense.T, total.magnitudes().values(), strict=True):
        logs = np.log(np.abs(column[np.nan_to_num(column) != 0].astype(float)))
        expected = len(logs), np.exp(logs.mean()), logs.std(ddof=1)
        figures = found["values"], found["typical"], found["spread"]
        assert figures == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_a_record_without_magnitudes_still_shows_missing_values():
    columns = {name: {"missing": own["missing"]} for name, own in RECORD["columns"].items()}
    earlier, dense = RECORD | {"columns": columns}, drawn(500, 1) * 100
    assert counted(dense).skew_from(earlier) is None
    dense[:, 0] = np.nan
    assert "price is missing in 100%" in counted(dense).skew_from(earlier)
