"""The default recipe's accuracy on real Criteo rows."""

import pytest

from tests.commands import User
from tests.pipeline import run_stages


@pytest.mark.long
def test_a_week_of_kaggle_rows(tmp_path, real_data):
    launch = ("launch.procs_per_node=2", "launch.device=cpu")
    outputs = run_stages(tmp_path, real_data / "kaggle_week.tsv.gz", *launch)
    test = outputs["evaluate"].manifest["test"]
    assert test["auc"] >= 0.755
    assert 0.95 <= test["calibration"] <= 1.05
    assert test["auc"] - outputs["export"].manifest["test"]["auc"] <= 0.0008


def test_the_week_reaches_the_registry_without_torchrec(tmp_path, real_data):
    """On two threads, and without the compiler, whose import would delay the first step."""
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.modules |= dict.fromkeys(['torchrec', 'fbgemm_gpu'])\n"
        "if 'clickmill.operations.job.worker' in sys.orig_argv:\n"
        "    sys.modules['torch._dynamo'] = None\n"
    )
    user = User(tmp_path, {"PYTHONPATH": str(blocked), "OMP_NUM_THREADS": "2"})
    result = user.json("run", "--data", real_data / "kaggle_week.tsv.gz", "--set=launch.device=cpu")
    assert result["test"]["auc"] >= 0.758
    version = user.mlflow.get_model_version_by_alias("criteo", "champion")
    assert user.mlflow.get_run(version.run_id).data.params["used.tables"] == "local"
