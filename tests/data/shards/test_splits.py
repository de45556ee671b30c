import json
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.splits import SPLITS, split_rules
from clickmill.data.shards.timeline import FileOrder
from clickmill.formats.manifests import ParsedFile
from clickmill.schema.rules import RowRule
from tests.pipeline import run_stages


def rules_of(files, days=None, **settings):
    """By default, each file is a day. Files named "val" and "test" have those roles."""
    roles = {}
    for (name, rows), day in zip(files.items(), days or range(len(files)), strict=True):
        role = name if name in SPLITS else "data"
        roles.setdefault(role, []).append(ParsedFile(name, name, day, role, rows, 0, 0, name, True))
    orders = {role: FileOrder.of(None, own) for role, own in roles.items()}
    return split_rules(RunDays(orders.pop("data"), orders), DataConfig(**settings))


def sizes(files, **settings):
    rules = rules_of(files, **settings).values()
    return [sum(b - a for ranges in rule.ranges.values() for a, b in ranges) for rule in rules]


def test_time_split_sizes():
    assert sizes({"a": 1000}) == [800, 100, 100]
    assert sizes({"a": 10**9}) == [990_000_000, 5_000_000, 5_000_000]
    assert sizes({"a": 900, "b": 100}) == [900, 50, 50]
    assert sizes({"a": 900, "b": 100}, val_fraction=0.2, test_fraction=0.05) == [750, 200, 50]


def test_held_out_days_and_files():
    week = {"a": 500, "b1": 100, "b2": 100, "c1": 20, "c2": 80}
    days = [0, 1, 1, 2, 2]
    assert sizes(week, days=days) == [700, 50, 50]
    assert sizes(week, days=days, val_days=1, test_days=1) == [500, 200, 100]
    with pytest.raises(UserError, match=r"val_days = 2 leaves none of the 3 day"):
        sizes(week, days=days, val_days=2, test_days=1)
    assert sizes({"a": 1000, "val": 7}) == [900, 7, 100]
    assert sizes({"a": 1000, "val": 7, "test": 8}) == [1000, 7, 8]
    assert rules_of({"a": 1000, "test": 8}, split="random")["val"].hashes == (0.9, 1.0)


limits = st.sets(st.integers(0, 8), min_size=2, max_size=2).map(sorted)
boxes = st.tuples(limits, limits, st.sampled_from([(0.0, 1.0), (0.0, 0.8), (0.5, 0.9)])).map(
    lambda each: RowRule({"a": [[*each[0], *each[1]]]}, each[2])
)
unions = st.lists(boxes, min_size=1, max_size=3).map(lambda own: reduce(RowRule.together_with, own))


@settings(derandomize=True, max_examples=100)
@given(unions, unions, limits, limits)
def test_rules_with_times_and_hashes_are_exact(one, other, positions, times):
    def rows(rule):
        stored = RowRule.from_json(json.loads(json.dumps(rule.to_json())))
        return stored.contains("a", *np.divmod(np.arange(81), 9)).reshape(9, 9)

    assert (rows(one.together_with(other)) == rows(one) | rows(other)).all()
    assert (rows(one.without(other)) == rows(one) & ~rows(other)).all()
    assert (rows(one.within(other)) == rows(one) & rows(other)).all()
    held = one.holds("a", *positions, (times[0], times[1] - 1))
    assert held is None or (rows(one)[slice(*positions), slice(*times)] == held).all()


ranges = (
    st.sets(st.integers(0, 30), max_size=8)
    .map(sorted)
    .map(lambda edges: RowRule({"a": [edges[n : n + 2] for n in range(0, len(edges) - 1, 2)]}))
)


@settings(derandomize=True, max_examples=100)
@given(ranges, ranges)
def test_rules_add_and_subtract_as_sets_do(one, other):
    def rows(rule):
        return set(np.flatnonzero(rule.contains("a", np.arange(31))))

    assert rows(one.without(other)) == rows(one) - rows(other)
    assert rows(one.together_with(other)) == rows(one) | rows(other)


def test_the_last_rows_are_validation_then_test():
    rules = rules_of({"a": 900, "b": 100}, val_fraction=0.2, test_fraction=0.05)
    assert rules["val"].ranges == {"a": [[750, 900]], "b": [[0, 50]]}
    assert rules["test"].ranges == {"b": [[50, 100]]}


def test_a_random_split_is_a_partition_that_new_files_do_not_move():
    def masks(files):
        rules = rules_of(files, split="random").values()
        return np.stack([rule.contains("a", np.arange(100_000)) for rule in rules])

    alone = masks({"a": 100_000})
    assert (alone.sum(axis=0) == 1).all()
    assert alone.mean(axis=1) == pytest.approx([0.8, 0.1, 0.1], abs=0.004)
    assert (alone == masks({"before": 7, "a": 100_000, "after": 5000})).all()


def test_data_that_cannot_be_learnt_from_is_refused(tmp_path, clicks):
    lines = clicks.read_text().splitlines(keepends=True)[:200]
    (tmp_path / "none").write_text("".join("0" + line[1:] for line in lines))
    with pytest.raises(UserError, match="no clicks in the data's 200 rows"):
        run_stages(tmp_path / "store", tmp_path / "none")
    (tmp_path / "few").write_text("0" + lines[0][1:] + "1" + lines[1][1:])
    with pytest.raises(UserError, match="validation split has 0 rows"):
        run_stages(tmp_path / "store", tmp_path / "few")


def test_the_last_day_is_halved_and_limits_take_the_first_rows():
    def ranges(**settings):
        rules = rules_of(dict.fromkeys("abcd", 5), (0, 1, 1, 1), split="last_day", **settings)
        return [rule.ranges for rule in rules.values()]

    train = {"a": [[0, 5]]}
    assert ranges() == [train, {"b": [[0, 5]], "c": [[0, 3]]}, {"c": [[3, 5]], "d": [[0, 5]]}]
    limited = ranges(max_val_rows=6, max_test_rows=2)
    assert limited == [train, {"b": [[0, 5]], "c": [[0, 1]]}, {"c": [[3, 5]]}]
    with pytest.raises(UserError, match="at least two days"):
        rules_of(dict.fromkeys("bcd", 5), (1, 1, 1), split="last_day")


def test_a_rule_holds_whole_stretches_as_it_holds_their_rows():
    rule = RowRule({"a": [[2, 4], [6, 9]]})
    for start in range(11):
        for stop in range(start + 1, 12):
            inside = {*rule.contains("a", np.arange(start, stop)).tolist()}
            assert rule.holds("a", start, stop) is (inside.pop() if len(inside) == 1 else None)
    assert RowRule(rule.ranges, (0.0, 0.5)).holds("a", 2, 3) is None
