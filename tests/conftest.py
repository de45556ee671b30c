import os
from pathlib import Path

import pytest

from clickmill.core.resources import limit_spinning
from clickmill.data.sources.synthetic import write_criteo
from tests.pipeline import run_stages

limit_spinning()
if "PYTEST_XDIST_WORKER" in os.environ:  # Each core has a worker already.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


#: The slowest folders start first, so that neither worker is left alone with one at the end.
SLOWEST = ("training", "flows", "components", "releases", "tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a whole module, or all of training, whose tests share standing ranks."""
    for item in items:
        shared = item.path.parent if item.path.parent.name == "training" else item.path
        item.add_marker(pytest.mark.xdist_group(f"{shared.parent.name}.{shared.stem}"))
    order = {folder: place for place, folder in enumerate(SLOWEST)}
    items.sort(key=lambda item: order.get(item.path.parent.name, len(order)))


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
