import os
from pathlib import Path

import pytest

from clickmill.ingest.synthetic import write_criteo
from tests.pipeline import run_stages

# Idle OpenMP threads would spin, and starve the servers and ranks beside them.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A file of 20,000 generated rows."""
    path = tmp_path_factory.mktemp("clicks") / "day_0.tsv"
    write_criteo(path, 20_000)
    return path


@pytest.fixture(scope="session")
def real_data():
    """Criteo's terms keep real rows out of the repository, so they are looked for beside it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not (folder / "kaggle_week.tsv.gz").exists():
        pytest.skip("real Criteo rows may not be redistributed, and none lie beside the checkout")
    return folder


@pytest.fixture(scope="session")
def trained_store(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(scope="session")
def trained(trained_store, clicks):
    """Every stage's output for the default recipe, trained on two ranks."""
    return run_stages(trained_store, clicks, "launch.procs_per_node=2", "launch.device=cpu")
