import gc
import os
from contextlib import suppress

import pytest

from clickmill.core import resources
from clickmill.core.process import lasting_imports


def test_limits_are_found_in_a_cgroup_above_our_own(tmp_path, monkeypatch):
    job = tmp_path / "slurm" / "job_1"
    (job / "step_0").mkdir(parents=True)
    (job / "step_0" / "memory.max").write_text("max\n")
    (job / "memory.max").write_text("1000\n")
    (job / "memory.stat").write_text("anon 300\nfile 600\n")
    (job / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "own").write_text("0::/slurm/job_1/step_0\n")
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUP", tmp_path / "own")
    assert (resources.total_memory(), resources.available_memory()) == (1000, 700)
    assert resources.cores() == 1


@pytest.mark.parametrize(
    ("own", "count"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "3k"}, "3k"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_a_users_choice_of_spinning_wins(monkeypatch, own, count):
    """OpenMP would let our count override the user's policy."""
    monkeypatch.setattr(os, "environ", dict(own))
    resources.limit_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == count


def test_garbage_is_collected_again_after_an_import_that_failed():
    with suppress(ImportError), lasting_imports():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
    assert gc.get_freeze_count()
    gc.unfreeze()
