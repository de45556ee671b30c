import numpy as np
import pytest

from clickmill.data.config import DataConfig
from clickmill.errors import UserError
from clickmill.features.split import split_rules
from tests.pipeline import run_stages


def sizes(files, **settings):
    rules = split_rules(DataConfig(**settings), files).values()
    return [sum(b - a for ranges in rule.ranges.values() for a, b in ranges) for rule in rules]


def test_time_split_sizes():
    assert sizes({"a": 1000}) == [800, 100, 100]
    assert sizes({"a": 10**9}) == [990_000_000, 5_000_000, 5_000_000]
    assert sizes({"a": 900, "b": 100}) == [900, 50, 50]
    assert sizes({"a": 900, "b": 100}, val_fraction=0.2, test_fraction=0.05) == [750, 200, 50]


def test_the_last_rows_are_validation_then_test():
    rules = split_rules(DataConfig(val_fraction=0.2, test_fraction=0.05), {"a": 900, "b": 100})
    assert rules["val"].ranges == {"a": [[750, 900]], "b": [[0, 50]]}
    assert rules["test"].ranges == {"b": [[50, 100]]}


def test_a_random_split_is_a_partition_that_new_files_do_not_move():
    def masks(files):
        rules = split_rules(DataConfig(split="random"), files).values()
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
