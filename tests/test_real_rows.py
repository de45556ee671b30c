"""The default recipe's accuracy on real Criteo rows."""

import pytest

from tests.pipeline import run_stages


@pytest.mark.long
def test_a_week_of_kaggle_rows(tmp_path, real_data):
    launch = ("launch.procs_per_node=2", "launch.device=cpu")
    outputs = run_stages(tmp_path, real_data / "kaggle_week.tsv.gz", *launch)
    test = outputs["evaluate"].manifest["test"]
    assert test["auc"] >= 0.755
    assert 0.95 <= test["calibration"] <= 1.05
    assert test["auc"] - outputs["export"].manifest["test"]["auc"] <= 0.0008
